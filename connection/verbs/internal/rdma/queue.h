// The data path of one queue pair. rdma-core has it as inline functions, which Go cannot call.

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_BATCH = 64 };

enum op_kind { OP_SEND, OP_BIND, OP_INVALIDATE };

// An op is what Go says of a work request.
struct op {
	uint64_t addr;
	struct ibv_mw *window;
	uint32_t length, key, access;
	uint8_t kind;
};

enum poll_flag { TAKE_EVENTS = 1, ARM_RECEIVES = 2, ARM_SENDS = 4, POLL_RECEIVES = 8 };

struct queue {
	struct ibv_qp *qp;
	struct ibv_comp_channel *events;
	struct ibv_cq *send_cq, *receive_cq;
	// data is what windows are bound to.
	struct ibv_mr *send_mr, *receive_mr, *data;
	uint32_t max_inline, receive_size, receive_slots, next_receive;
	// A queue is armed until its event has been taken.
	bool sends_armed, receives_armed;
	// The ops that were ever posted, and those of them that have completed.
	uint64_t posted, completed;
	// status is the first failure. A flush counts only until its cause is known.
	enum ibv_wc_status status;

	struct op ops[MAX_BATCH];
	// The lengths of the messages that the last poll has found.
	uint32_t lengths[MAX_BATCH];

	struct ibv_send_wr send_wrs[MAX_BATCH];
	struct ibv_recv_wr receive_wrs[MAX_BATCH];
	struct ibv_sge pieces[MAX_BATCH];
	struct ibv_wc completions[MAX_BATCH];
};

// queue_post posts the next receive slots, and then the first ops. It returns 0 or an errno.
int queue_post(struct queue *q, int receives, int ops);
// queue_poll does what the flags say, and polls the send queue. It returns the count of messages, or -errno.
int queue_poll(struct queue *q, int flags);

// These wrap macros and inline functions.
struct ibv_mr *register_memory(struct ibv_pd *pd, void *addr, size_t length, unsigned access);
int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *attr);
