// Package jsonfile stores state in /run.
package jsonfile

import (
	"encoding/json"
	"os"
)

// Write replaces a file in one step, so that a process that dies leaves the old or the new. It has one writer at a time.
func Write[T any](path string, value *T) error {
	b, err := json.Marshal(value)
	if err == nil {
		err = os.WriteFile(path+".new", b, 0o644)
	}
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	return err
}
