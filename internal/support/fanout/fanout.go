// Package fanout applies a function to many inputs at once, where one failure must not hide the rest.
package fanout

import (
	"errors"

	"golang.org/x/sync/errgroup"
)

// Map returns f's result for each input, in order. At most limit calls run at a time.
func Map[In, Out any](limit int, inputs []In, f func(In) Out) []Out {
	outputs := make([]Out, len(inputs))
	_ = run(limit, len(inputs), func(i int) error { // nothing fails
		outputs[i] = f(inputs[i])
		return nil
	})
	return outputs
}

// Collect is Map for a function that can fail. It returns the successes, and the failures joined.
func Collect[In, Out any](limit int, inputs []In, f func(In) (Out, error)) ([]Out, error) {
	outputs := make([]Out, len(inputs))
	errs := run(limit, len(inputs), func(i int) (err error) {
		outputs[i], err = f(inputs[i])
		return err
	})
	successes := 0
	for i, err := range errs {
		if err == nil {
			outputs[successes] = outputs[i]
			successes++
		}
	}
	return outputs[:successes], errors.Join(errs...)
}

// run returns f's result for each index below n. It is not generic, so that the binary has it only once.
func run(limit, n int, f func(int) error) []error {
	if n == 1 { // a scan has thousands of these, and a goroutine for each is slow
		return []error{f(0)}
	}
	errs := make([]error, n)
	var group errgroup.Group
	group.SetLimit(limit)
	for i := range n {
		group.Go(func() error {
			errs[i] = f(i)
			return nil
		})
	}
	_ = group.Wait() // nothing fails
	return errs
}
