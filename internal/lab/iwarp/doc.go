// Package iwarp tests the kernel path on iWARP and RoCE v1, and with an RDMA driver that has yet to load.
// It needs root and the build tag lab.
package iwarp
