// Package ib tests discovery against the real OpenSM, and compares it with ibsrpdm and
// srp_daemon, in iblab. The suite needs root and the build tag lab; see docs/testing.md.
package ib
