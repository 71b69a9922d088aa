//go:build !amd64

package crc

func vectorWays() []way { return nil }
