// Package lab tests srpinit against peers that we did not write: Linux's ib_srpt, ib_srp and umad in
// QEMU, libnbd's tools and fio. The suite needs root and the build tag lab; see docs/testing.md.
package lab
