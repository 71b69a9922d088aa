// Package rdma is the only caller of libibverbs and librdmacm. It is empty without the build tag verbs.
//
// C keeps no pointer to Go's memory, and the adapter reaches only what [QueuePair.Register] has mapped.
package rdma
