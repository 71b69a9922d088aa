// Package jsonfile writes JSON state files so that a process that dies leaves no half-written one.
package jsonfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
)

// Write replaces a file in one step, so that a process that dies leaves the old or the new.
// It has one writer at a time.
//
// On a full file system it can still change a file that exists, if all the bytes that differ are in one page.
// A reader may then see that change in part. After an error the file is as it was.
func Write[T any](path string, value *T) error {
	b, err := json.Marshal(value)
	if err != nil {
		return err
	}
	err = replace(path, b)
	if err != nil && patch(path, b) == nil {
		return nil
	}
	return err
}

func replace(path string, b []byte) error {
	temporary := path + ".new"
	err := os.WriteFile(temporary, b, 0o644)
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary) // there need not be one
	}
	return err
}

var errScattered = errors.New("the change spans pages")

// patch overwrites the bytes that differ, and turns those left over into blanks. Linux
// copies a write into a file page by page, and only between pages can a signal or a lack of space end it.
func patch(path string, b []byte) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	old, err := io.ReadAll(f)
	if err != nil {
		return err
	}
	b = append(b, bytes.Repeat([]byte{' '}, max(len(old)-len(b), 0))...)
	start, end := difference(old, b)
	if start == end {
		return nil
	}
	if page := os.Getpagesize(); start/page != (end-1)/page {
		return errScattered
	}
	_, err = f.WriteAt(b[start:end], int64(start))
	return err
}

// difference returns the least range of b outside which it equals old, which is no longer.
func difference(old, b []byte) (start, end int) {
	for start < len(old) && old[start] == b[start] {
		start++
	}
	end = len(b)
	for end > start && end <= len(old) && old[end-1] == b[end-1] {
		end--
	}
	return start, end
}
