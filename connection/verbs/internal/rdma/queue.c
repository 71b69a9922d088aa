//go:build verbs

#include "queue.h"

#include <errno.h>
#include <stddef.h>

static int post_receives(struct queue *q, int count)
{
	for (int i = 0; i < count; i++) {
		q->pieces[i] = (struct ibv_sge){
			.addr = (uintptr_t)q->receive_mr->addr + (size_t)q->next_receive * q->receive_size,
			.length = q->receive_size,
			.lkey = q->receive_mr->lkey,
		};
		q->receive_wrs[i] = (struct ibv_recv_wr){
			.next = i + 1 < count ? &q->receive_wrs[i + 1] : NULL,
			.sg_list = &q->pieces[i],
			.num_sge = 1,
		};
		q->next_receive = (q->next_receive + 1) % q->receive_slots;
	}
	struct ibv_recv_wr *refused;
	return ibv_post_recv(q->qp, q->receive_wrs, &refused);
}

static void describe(struct queue *q, const struct op *op, struct ibv_send_wr *wr, struct ibv_sge *piece)
{
	*wr = (struct ibv_send_wr){.sg_list = piece};
	switch (op->kind) {
	case OP_SEND:
		wr->opcode = IBV_WR_SEND;
		*piece = (struct ibv_sge){.addr = op->addr, .length = op->length, .lkey = q->send_mr->lkey};
		wr->num_sge = op->length > 0; // some adapters take a length of 0 for 2 GiB
		if (op->length <= q->max_inline)
			wr->send_flags = IBV_SEND_INLINE;
		break;
	case OP_BIND:
		wr->opcode = IBV_WR_BIND_MW;
		wr->bind_mw.mw = op->window;
		wr->bind_mw.rkey = op->key;
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){
			.mr = q->data, .addr = op->addr, .length = op->length, .mw_access_flags = op->access};
		break;
	case OP_INVALIDATE:
		wr->opcode = IBV_WR_LOCAL_INV;
		wr->invalidate_rkey = op->key;
		break;
	}
}

// Only the last op of a batch reports its completion, which covers those before it.
static int post_ops(struct queue *q, int count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_send_wr *wr = &q->send_wrs[i];
		describe(q, &q->ops[i], wr, &q->pieces[i]);
		wr->wr_id = ++q->posted;
		wr->next = i + 1 < count ? wr + 1 : NULL;
	}
	q->send_wrs[count - 1].send_flags |= IBV_SEND_SIGNALED;
	struct ibv_send_wr *refused;
	int err = ibv_post_send(q->qp, q->send_wrs, &refused);
	// A binding names its window by the previous key, and the library leaves it to us to note the new one.
	for (int i = 0; i < count; i++)
		if (q->ops[i].kind == OP_BIND)
			q->ops[i].window->rkey = q->ops[i].key;
	return err;
}

int queue_post(struct queue *q, int receives, int ops)
{
	int err = receives > 0 ? post_receives(q, receives) : 0;
	if (err == 0 && ops > 0)
		err = post_ops(q, ops);
	return err;
}

// The descriptor does not block. Only a queue that is armed can have an event.
static int take_events(struct queue *q)
{
	while (q->sends_armed || q->receives_armed) {
		struct ibv_cq *cq;
		void *unused;
		if (ibv_get_cq_event(q->events, &cq, &unused) != 0)
			return errno == EAGAIN ? 0 : errno;
		ibv_ack_cq_events(cq, 1);
		if (cq == q->send_cq)
			q->sends_armed = false;
		else
			q->receives_armed = false;
	}
	return 0;
}

static int arm(struct ibv_cq *cq, bool *armed)
{
	if (*armed)
		return 0;
	*armed = true;
	return ibv_req_notify_cq(cq, 0);
}

static bool succeeded(struct queue *q, const struct ibv_wc *wc)
{
	if (wc->status == IBV_WC_SUCCESS)
		return true;
	if (q->status == IBV_WC_SUCCESS || q->status == IBV_WC_WR_FLUSH_ERR)
		q->status = wc->status;
	return false;
}

static int poll_receives(struct queue *q)
{
	int found = ibv_poll_cq(q->receive_cq, MAX_BATCH, q->completions);
	for (int i = 0; i < found; i++) {
		if (!succeeded(q, &q->completions[i]))
			return i;
		q->lengths[i] = q->completions[i].byte_len;
	}
	return found;
}

static int poll_sends(struct queue *q)
{
	int found;
	do {
		found = ibv_poll_cq(q->send_cq, MAX_BATCH, q->completions);
		for (int i = 0; i < found; i++)
			if (succeeded(q, &q->completions[i]))
				q->completed = q->completions[i].wr_id;
	} while (found == MAX_BATCH);
	return found;
}

int queue_poll(struct queue *q, int flags)
{
	int err = flags & TAKE_EVENTS ? take_events(q) : 0;
	if (err == 0 && flags & ARM_RECEIVES)
		err = arm(q->receive_cq, &q->receives_armed);
	if (err == 0 && flags & ARM_SENDS)
		err = arm(q->send_cq, &q->sends_armed);
	if (err != 0)
		return err > 0 ? -err : -EIO;
	int messages = flags & POLL_RECEIVES ? poll_receives(q) : 0;
	if (messages < 0 || poll_sends(q) < 0)
		return -EIO;
	return messages;
}

struct ibv_mr *register_memory(struct ibv_pd *pd, void *addr, size_t length, unsigned access)
{
	return ibv_reg_mr(pd, addr, length, access);
}

int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *attr)
{
	return ibv_query_port(context, number, attr);
}
