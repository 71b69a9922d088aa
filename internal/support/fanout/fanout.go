// Package fanout applies a function to many inputs at once, where one failure must not hide the rest.
package fanout

import (
	"errors"

	"golang.org/x/sync/errgroup"
)

// Map returns f's result for each input, in order. At most limit calls run at a time.
func Map[In, Out any](limit int, inputs []In, f func(In) Out) []Out {
	if len(inputs) == 1 { // a scan has thousands of these, and a goroutine for each is slow
		return []Out{f(inputs[0])}
	}
	outputs := make([]Out, len(inputs))
	var group errgroup.Group
	group.SetLimit(limit)
	for i, in := range inputs {
		group.Go(func() error {
			outputs[i] = f(in)
			return nil
		})
	}
	_ = group.Wait() // nothing fails
	return outputs
}

// Collect is Map for a function that can fail. It returns the successes, and the failures joined.
func Collect[In, Out any](limit int, inputs []In, f func(In) (Out, error)) ([]Out, error) {
	type result struct {
		out Out
		err error
	}
	outputs := make([]Out, 0, len(inputs))
	var errs []error
	results := Map(limit, inputs, func(in In) result {
		out, err := f(in)
		return result{out, err}
	})
	for _, r := range results {
		if r.err != nil {
			errs = append(errs, r.err)
		} else {
			outputs = append(outputs, r.out)
		}
	}
	return outputs, errors.Join(errs...)
}
