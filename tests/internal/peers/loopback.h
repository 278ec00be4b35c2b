/* What exact and features share: two queue pairs of one process, connected to each other. */
#ifndef LOOPBACK_H
#define LOOPBACK_H

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rc.h"

#define NEED(condition)                                                                        \
	do {                                                                                   \
		if (!(condition)) {                                                            \
			printf("%s:%d: failed: %s (errno %d)\n", __func__, __LINE__, #condition, errno); \
			exit(1);                                                               \
		}                                                                              \
	} while (0)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

enum { PIECES = 4, DEPTH = 8, MAX_INLINE = 200, RNR_FOR_EVER = 7 };

static struct rc_port port;
static struct ibv_pd *pd;
static struct ibv_cq *sends, *receives;
static struct ibv_qp *a, *b; /* a sends to b */

static inline void open_device(void)
{
	NEED(!rc_open(&port, NULL, 1, -1) && (pd = ibv_alloc_pd(port.context)));
	NEED((sends = ibv_create_cq(port.context, 15, NULL, NULL, 0)));
	NEED((receives = ibv_create_cq(port.context, 15, NULL, NULL, 0)));
}

static inline struct ibv_ah_attr path_to(union ibv_gid gid)
{
	return (struct ibv_ah_attr){
		.is_global = 1, .port_num = 1, .grh = {.dgid = gid, .sgid_index = port.gid_index, .hop_limit = 1}};
}

/* Unlike rc_connect, this gives up within milliseconds, and its PSNs soon wrap. */
static inline void join(struct ibv_qp *qp, uint32_t peer, int rnr_retry)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .ah_attr = path_to(port.gid),
		.rq_psn = 0xfffff0, .sq_psn = 0xfffff0, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
		.min_rnr_timer = 1, .timeout = 8, .retry_cnt = 2, .rnr_retry = rnr_retry};

	NEED(!rc_init(&port, qp));
	NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline struct ibv_qp *new_qp(enum ibv_qp_type type, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr attr = {.send_cq = sends, .recv_cq = receives, .srq = srq, .qp_type = type,
					.cap = {DEPTH, DEPTH, PIECES, PIECES, MAX_INLINE}};
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);

	NEED(qp);
	return qp;
}

/* Replaces a and b. */
static inline void new_pair(struct ibv_srq *srq, int rnr_retry)
{
	NEED(!a || !ibv_destroy_qp(a));
	NEED(!b || !ibv_destroy_qp(b));
	a = new_qp(IBV_QPT_RC, srq);
	b = new_qp(IBV_QPT_RC, srq);
	join(a, b->qp_num, rnr_retry);
	join(b, a->qp_num, rnr_retry);
}

static inline struct ibv_wc next(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int n;

	while (!(n = ibv_poll_cq(cq, 1, &wc)))
		;
	NEED(n == 1);
	return wc;
}

static inline void post(struct ibv_qp *qp, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	wr.send_flags |= IBV_SEND_SIGNALED;
	NEED(!ibv_post_send(qp, &wr, &bad));
}

static inline void post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = count}, *bad;

	NEED(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

/* Runs one request on a. */
static inline enum ibv_wc_status outcome(enum ibv_wr_opcode opcode, struct ibv_sge local, uint64_t address, uint32_t rkey)
{
	post(a, (struct ibv_send_wr){.opcode = opcode, .sg_list = &local, .num_sge = 1, .wr.rdma = {address, rkey}});
	return next(sends).status;
}

#endif
