// Package verbs tests userspace sessions on RDMA adapters against Linux's target: on InfiniBand, soft RoCE and soft
// iWARP. The suite needs root and the build tag lab; see docs/testing.md.
package verbs
