package report

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"path"
	"text/tabwriter"
	"time"

	"github.com/srpinit/srpinit/internal/wire"
)

// Write writes a tar.gz with one directory, top. That has the parts' files, and an index.txt with their outcomes.
func Write(w io.Writer, top string, now time.Time, outcomes []Outcome) error {
	all := []file{{"index.txt", index(now, outcomes)}}
	for _, o := range outcomes {
		all = append(all, o.files...)
	}
	compressed := gzip.NewWriter(w)
	archive := tar.NewWriter(compressed)
	for _, f := range all {
		header := tar.Header{
			Name: path.Join(top, wire.Printable(f.name)), Mode: 0o600, Size: int64(len(f.content)),
			ModTime: now.Truncate(time.Second), // tar would round it up, and then warn of the future
		}
		if err := archive.WriteHeader(&header); err != nil {
			return err
		}
		if _, err := archive.Write(f.content); err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return compressed.Close()
}

func index(now time.Time, outcomes []Outcome) []byte {
	var text bytes.Buffer
	fmt.Fprintf(&text, "Collected by srpinit report at %s.\n\n", now.Format(time.RFC3339))
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "PART\tSTATE\tWHAT")
	for _, o := range outcomes {
		what := o.About
		if o.Note != "" {
			what += ": " + o.Note
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", wire.Printable(o.Name), o.State, wire.Line(what))
	}
	_ = table.Flush() // a buffer takes all
	return text.Bytes()
}
