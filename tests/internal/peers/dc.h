/* What the peers that use libmlx5's DC transport share. A function that fails returns NULL or an errno. */
#ifndef DC_H
#define DC_H

#include <endian.h>
#include <infiniband/mlx5dv.h>

#include "rc.h"

static inline struct ibv_ah_attr dc_path(const struct rc_port *port, union ibv_gid gid, uint16_t lid)
{
	return (struct ibv_ah_attr){
		.dlid = lid,
		.port_num = port->number,
		.is_global = port->attr.link_layer == IBV_LINK_LAYER_ETHERNET,
		.grh = {.dgid = gid, .sgid_index = port->gid_index, .hop_limit = 64},
	};
}

/* The first partition of which the port is a full member, as package uverbs chooses, or else the first. */
static inline int dc_partition(const struct rc_port *port)
{
	__be16 key;

	for (int i = 0; i < port->attr.pkey_tbl_len && !ibv_query_pkey(port->context, port->number, i, &key); i++)
		if (be16toh(key) > 0x8000)
			return i;
	return 0;
}

/* Returns a target that is ready, and only therefore has its number. */
static inline struct ibv_qp *dc_target(const struct rc_port *port, struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq, uint64_t key)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_DRIVER, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};
	struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = {MLX5DV_DCTYPE_DCT, .dct_access_key = key}};
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = port->number, .pkey_index = dc_partition(port), .qp_access_flags = RC_ACCESS,
		.path_mtu = port->attr.active_mtu, .min_rnr_timer = 12, .ah_attr = dc_path(port, port->gid, port->attr.lid),
	};
	struct ibv_qp *qp = mlx5dv_create_qp(port->context, &init, &dc);

	if (!qp || (errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)))
		return NULL;
	attr.qp_state = IBV_QPS_RTR;
	errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER);
	return errno ? NULL : qp;
}

/* Takes an initiator from any state to RTS. timeout is the code for the wait for an acknowledgement. */
static inline int dc_activate(const struct rc_port *port, struct ibv_qp *qp, int timeout)
{
	static const struct {
		enum ibv_qp_state state;
		int mask;
	} steps[] = {
		{IBV_QPS_RESET, 0},
		{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT},
		{IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU},
		{IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC},
	};
	struct ibv_qp_attr attr = {
		.port_num = port->number, .pkey_index = dc_partition(port), .path_mtu = port->attr.active_mtu,
		.ah_attr = dc_path(port, port->gid, port->attr.lid),
		.timeout = timeout, .retry_cnt = 6, .rnr_retry = 7, .max_rd_atomic = RC_READ_DEPTH,
	};
	int error = 0;

	for (unsigned i = 0; !error && i < sizeof(steps) / sizeof(*steps); i++) {
		attr.qp_state = steps[i].state;
		error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i].mask);
	}
	return error;
}

/* Returns an initiator that is ready. */
static inline struct ibv_qp *dc_initiator(const struct rc_port *port, struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
				  IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
				  IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
	};
	struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCI}};
	struct ibv_qp *qp = mlx5dv_create_qp(port->context, &init, &dc);

	return !qp || (errno = dc_activate(port, qp, 16)) ? NULL : qp;
}

struct dc_dest {
	struct ibv_ah *ah;
	uint32_t target;
	uint64_t key;
};

/* This is ibv_post_send for DC, which libmlx5 offers only through the ibv_wr functions. Inline data has one element. */
static inline int dc_post(struct ibv_qp *initiator, struct dc_dest to, const struct ibv_send_wr *wr)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(initiator);

	ibv_wr_start(qp);
	for (; wr; wr = wr->next) {
		qp->wr_id = wr->wr_id;
		qp->wr_flags = wr->send_flags;
		switch (wr->opcode) {
		case IBV_WR_SEND: ibv_wr_send(qp); break;
		case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(qp, wr->imm_data); break;
		case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr); break;
		case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data); break;
		case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr); break;
		case IBV_WR_ATOMIC_FETCH_AND_ADD:
			ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add);
			break;
		case IBV_WR_ATOMIC_CMP_AND_SWP:
			ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add, wr->wr.atomic.swap);
			break;
		default: ibv_wr_abort(qp); return EINVAL;
		}
		mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), to.ah, to.target, to.key);
		if (wr->send_flags & IBV_SEND_INLINE)
			ibv_wr_set_inline_data(qp, (void *)(uintptr_t)wr->sg_list->addr, wr->sg_list->length);
		else
			ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
	}
	return ibv_wr_complete(qp);
}

#endif
