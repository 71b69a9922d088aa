// Package deb tests what users install: the Debian packages, the RPMs, their units and `go install`.
// Its tests need the build tag "lab".
package deb
