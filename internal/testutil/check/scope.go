package check

import (
	"fmt"
	"slices"
)

// Cleaner is a [T] that also releases resources at its end. Tests and a [Scope] implement it.
type Cleaner interface {
	T
	Cleanup(func())
}

// Scope lets an example use the fakes that take a test. Its zero value is ready.
type Scope struct{ cleanups []func() }

// Helper does nothing.
func (*Scope) Helper() {}

// Fatalf panics with the message.
func (*Scope) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

// Cleanup registers f for Close.
func (s *Scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

// Close calls the registered functions, the last one first.
func (s *Scope) Close() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
}
