// Package fabric tests srpinit on a whole InfiniBand fabric in QEMU, with Linux's ib_srp and ib_srpt, OpenSM, udev
// and multipathd. The suite needs root and the build tag lab; see docs/testing.md.
package fabric
