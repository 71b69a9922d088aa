// Package monitoring tests the alert rules and the dashboard with a real Prometheus, on loopback.
// Its tests need the build tag "lab".
package monitoring
