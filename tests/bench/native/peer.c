//go:build system && cgo && linux

#include "peer.h"

#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))

static const char *connect_qp(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .path_mtu = IBV_MTU_4096, .dest_qp_num = qp->qp_num,
		.ah_attr = {.port_num = 1, .is_global = 1},
	};
	static const struct { enum ibv_qp_state state; int mask; } steps[] = {
		{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
		{IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN},
		{IBV_QPS_RTS, IBV_QP_SQ_PSN},
	};
	for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
		attr.qp_state = steps[i].state;
		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i].mask))
			return "ibv_modify_qp";
	}
	return NULL;
}

// As in perftest, the lists of requests are built once.
static void build_requests(struct peer *peer)
{
	const struct plan *plan = &peer->plan;
	static const enum ibv_wr_opcode opcodes[] = {
		[OP_WRITE] = IBV_WR_RDMA_WRITE, [OP_READ] = IBV_WR_RDMA_READ, [OP_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
		[OP_SEND] = IBV_WR_SEND, [OP_RECV] = IBV_WR_SEND,
	};
	int pieces = plan->sges ? plan->sges : 1;
	uint32_t piece = plan->length / pieces;
	for (int i = 0; i < plan->batch; i++) {
		bool last = i == plan->batch - 1;
		uint64_t offset = (uint64_t)i * plan->length;
		struct ibv_send_wr *send = &peer->sends[i];
		for (int j = 0; j < pieces; j++)
			peer->sges[i][j] = (struct ibv_sge){(uintptr_t)peer->buffer + offset + j * piece, piece, peer->mr->lkey};
		peer->recvs[i] = (struct ibv_recv_wr){i + 1, last ? NULL : &peer->recvs[i + 1], peer->sges[i], pieces};
		// librxe takes the inline flag from these flags, also after ibv_wr_set_inline_data.
		*send = (struct ibv_send_wr){
			.wr_id = i + 1, .next = last ? NULL : send + 1, .sg_list = peer->sges[i], .num_sge = pieces, .opcode = opcodes[plan->op],
			.send_flags = (i >= plan->batch - plan->completions ? IBV_SEND_SIGNALED : 0) | (plan->sges ? 0 : IBV_SEND_INLINE),
		};
		if (plan->op == OP_FETCH_ADD) {
			send->wr.atomic.remote_addr = plan->remote_address + offset;
			send->wr.atomic.rkey = plan->remote_key;
			send->wr.atomic.compare_add = plan->addend;
		} else if (plan->op != OP_SEND) {
			send->wr.rdma.remote_addr = plan->remote_address + offset;
			send->wr.rdma.rkey = plan->remote_key;
		}
	}
}

const char *peer_open(struct peer *peer, struct ibv_device *device)
{
	const struct plan *plan = &peer->plan;
	size_t size = (size_t)plan->batch * plan->length;
	// libmlx5 reads this when a device is opened, and applies it to each lock that it then makes.
	setenv("MLX5_SINGLE_THREADED", plan->lock_free ? "1" : "0", 1);
	if (!(peer->context = ibv_open_device(device)))
		return "ibv_open_device";
	if (!(peer->pd = ibv_alloc_pd(peer->context)))
		return "ibv_alloc_pd";
	if (!(peer->buffer = malloc(size)) || !(peer->mr = ibv_reg_mr(peer->pd, peer->buffer, size, IBV_ACCESS_LOCAL_WRITE)))
		return "ibv_reg_mr";

	struct ibv_cq_init_attr_ex cq = {.cqe = plan->depth, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN};
	if (plan->lock_free) {
		cq.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
		cq.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	}
	if (!(peer->cq = ibv_create_cq_ex(peer->context, &cq)))
		return "ibv_create_cq_ex";

	// Naming the operations gives libmlx5 its smallest ring, whichever call posts them.
	struct ibv_qp_init_attr_ex qp = {
		.qp_type = IBV_QPT_RC, .pd = peer->pd, .send_cq = ibv_cq_ex_to_cq(peer->cq), .recv_cq = ibv_cq_ex_to_cq(peer->cq),
		.cap = {plan->depth, plan->depth, plan->max_sge, plan->max_sge, plan->max_inline},
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
				  (plan->op == OP_FETCH_ADD ? IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD : 0),
	};
	if (!(peer->qp = ibv_create_qp_ex(peer->context, &qp)) || !(peer->qp_ex = ibv_qp_to_qp_ex(peer->qp)))
		return "ibv_create_qp_ex";
	build_requests(peer);
	return connect_qp(peer->qp);
}

void peer_close(struct peer *peer)
{
	if (peer->qp)
		ibv_destroy_qp(peer->qp);
	if (peer->cq)
		ibv_destroy_cq(ibv_cq_ex_to_cq(peer->cq));
	if (peer->mr)
		ibv_dereg_mr(peer->mr);
	if (peer->pd)
		ibv_dealloc_pd(peer->pd);
	if (peer->context)
		ibv_close_device(peer->context);
	free(peer->buffer);
}

enum layout { DATA_INLINE, ONE_SGE, SGE_LIST };

INLINE enum layout layout_of(const struct plan *plan)
{
	return plan->sges == 0 ? DATA_INLINE : plan->sges == 1 ? ONE_SGE : SGE_LIST;
}

INLINE int post(struct peer *peer, enum op op, enum layout layout, bool builder)
{
	if (op == OP_RECV) {
		struct ibv_recv_wr *refused;
		return ibv_post_recv(peer->qp, peer->recvs, &refused);
	}
	if (!builder) {
		struct ibv_send_wr *refused;
		return ibv_post_send(peer->qp, peer->sends, &refused);
	}
	struct ibv_qp_ex *qp = peer->qp_ex;
	ibv_wr_start(qp);
	for (int i = 0, batch = peer->plan.batch; i < batch; i++) {
		const struct ibv_send_wr *send = &peer->sends[i];
		const struct ibv_sge *sge = peer->sges[i];
		qp->wr_id = i + 1;
		qp->wr_flags = send->send_flags;
		switch (op) {
		case OP_WRITE: ibv_wr_rdma_write(qp, send->wr.rdma.rkey, send->wr.rdma.remote_addr); break;
		case OP_READ: ibv_wr_rdma_read(qp, send->wr.rdma.rkey, send->wr.rdma.remote_addr); break;
		case OP_FETCH_ADD:
			ibv_wr_atomic_fetch_add(qp, send->wr.atomic.rkey, send->wr.atomic.remote_addr, send->wr.atomic.compare_add);
			break;
		default: ibv_wr_send(qp);
		}
		switch (layout) {
		case DATA_INLINE: ibv_wr_set_inline_data(qp, (void *)(uintptr_t)sge->addr, sge->length); break;
		case ONE_SGE: ibv_wr_set_sge(qp, sge->lkey, sge->addr, sge->length); break;
		case SGE_LIST: ibv_wr_set_sge_list(qp, send->num_sge, sge);
		}
	}
	return ibv_wr_complete(qp);
}

INLINE uint64_t poll_batch(struct peer *peer, enum op op, bool iterator)
{
	struct ibv_cq_ex *cq = peer->cq;
	int batch = peer->plan.completions;
	uint64_t sum = 0;
	if (!iterator) {
		if (ibv_poll_cq(ibv_cq_ex_to_cq(cq), batch, peer->completions) != batch)
			return 0;
		for (const struct ibv_wc *wc = peer->completions; wc < peer->completions + batch; wc++)
			if (wc->status == IBV_WC_SUCCESS)
				sum += wc->wr_id + (op == OP_RECV ? wc->byte_len : 0);
		return sum;
	}
	struct ibv_poll_cq_attr attr = {0};
	if (ibv_start_poll(cq, &attr))
		return 0;
	do {
		if (cq->status == IBV_WC_SUCCESS)
			sum += cq->wr_id + (op == OP_RECV ? ibv_wc_read_byte_len(cq) : 0);
	} while (--batch && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	return sum;
}

int peer_post(uintptr_t handle)
{
	struct peer *peer = (struct peer *)handle;
	return post(peer, peer->plan.op, layout_of(&peer->plan), peer->plan.builder);
}

uint64_t peer_poll(uintptr_t handle)
{
	struct peer *peer = (struct peer *)handle;
	return poll_batch(peer, peer->plan.op, peer->plan.iterator);
}

INLINE uint64_t lap(struct peer *peer, int batches, enum op op, enum layout layout, bool builder, bool iterator)
{
	uint64_t sum = 0;
	while (batches-- && !post(peer, op, layout, builder))
		sum += poll_batch(peer, op, iterator);
	return sum;
}

// Each plan gets a loop of its own, as it would in a program that has only one.
INLINE uint64_t lap_by_calls(struct peer *peer, int batches, enum op op, enum layout layout)
{
	if (peer->plan.builder)
		return peer->plan.iterator ? lap(peer, batches, op, layout, true, true) : lap(peer, batches, op, layout, true, false);
	return peer->plan.iterator ? lap(peer, batches, op, layout, false, true) : lap(peer, batches, op, layout, false, false);
}

INLINE uint64_t lap_by_layout(struct peer *peer, int batches, enum op op)
{
	switch (layout_of(&peer->plan)) {
	case DATA_INLINE: return lap_by_calls(peer, batches, op, DATA_INLINE);
	case ONE_SGE: return lap_by_calls(peer, batches, op, ONE_SGE);
	default: return lap_by_calls(peer, batches, op, SGE_LIST);
	}
}

uint64_t peer_lap(struct peer *peer, int batches)
{
	switch (peer->plan.op) {
	case OP_WRITE: return lap_by_layout(peer, batches, OP_WRITE);
	case OP_READ: return lap_by_layout(peer, batches, OP_READ);
	case OP_FETCH_ADD: return lap_by_layout(peer, batches, OP_FETCH_ADD);
	case OP_SEND: return lap_by_layout(peer, batches, OP_SEND);
	default: return lap_by_calls(peer, batches, OP_RECV, SGE_LIST);
	}
}
