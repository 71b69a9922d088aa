// Package simulation has only tests. They run one disk over many paths against random schedules of faults, in
// simulated time, and compare what the target stores and returns with a model.
package simulation
