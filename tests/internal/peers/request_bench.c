/*
 * request_bench is the libibverbs twin of tests/bench. It reads plans from standard
 * input, and runs each in every way that libibverbs has to post and to poll.
 *
 *   request_bench [-l] [-p] DEVICE
 *     -l  take no locks; only libmlx5 has such a mode
 *     -p  poll with ibv_poll_cq alone (rdma-core 44's ibv_end_poll skips an entry on rxe)
 *
 * A plan is a "queues" line, steps with their requests, and a "run" line:
 *
 *   queues RC|UC|UD|SRD|DCI PAIRS SHARED LOOPED PLAIN LATE MAX-INLINE SLOTS SLOT-SIZE
 *   step PAIR COMPLETIONS
 *   request ID RECEIVE-ID SIZE SGES INLINE SIGNALED OPERATION
 *   run LAPS
 *
 * tests/bench/plan.go defines these. For each plan the program prints a JSON array with the
 * laps of each way. It exits with a message if a request fails, or if its data does not arrive.
 */
#include <endian.h>
#include <err.h>
#include <infiniband/efadv.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "dc.h"
#include "laps.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* These are as in tests/bench/plan.go. */
enum { DEPTH = 32, CQ_SIZE = 64, MAX_SGE = 4, MAX_POLL = 256, EFA_SGES = 2, HEADROOM = 64, OPERAND = 0x01020304 };
enum { ID_RECEIVE = 1, ID_IMMEDIATE = 2 };

enum { MAX_PAIRS = 64, MAX_REQUESTS = 1024, GRH_SIZE = 40, QKEY = 0x11111111, DC_KEY = 0x22222222 };

/* How a request names its data. MIXED stands for a layout or an opcode that varies within a plan. */
enum { INLINE, ONE_SGE, SGE_LIST, MIXED = -1 };

struct request {
	struct ibv_send_wr send;
	struct ibv_recv_wr receive;
	struct ibv_sge local[MAX_SGE], scatter[MAX_SGE];
	int layout;
	unsigned size;
	unsigned char *local_data, *remote_data;
	/* The same two, or plain memory that is copied through them. Only a message is copied at its target. */
	unsigned char *user_data, *user_target;
	/* The peer of a datagram. In send, a read or a write on SRD has its remote address in that place. */
	struct ibv_ah *ah;
	uint32_t remote_qpn;
};

struct step {
	struct ibv_qp *sender, *receiver;
	struct ibv_qp_ex *sender_ex;
	struct mlx5dv_qp_ex *initiator;
	struct request *first, *end;
	struct ibv_recv_wr *receives, *last_receive;
	int completions;
};

static struct rc_port port;
static bool is_efa, lock_free, has_extended_poll = true;

static struct {
	enum ibv_qp_type transport;
	unsigned pairs, plain, late, slots, slot_size;
	unsigned char *plain_memory;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cq_ex;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	struct ibv_qp *senders[MAX_PAIRS], *receivers[MAX_PAIRS];
	uint32_t window_key; /* of the last bind */
	int opcode, layout;
	bool dc, srd; /* what IBV_QPT_DRIVER stands for */
	bool one_sided; /* some request is no send */
	struct request *requests_end;
	struct step *steps_end;
} plan;

static struct request requests[MAX_REQUESTS];
static struct step steps[MAX_REQUESTS];

static const struct {
	const char *name;
	enum ibv_wr_opcode opcode;
} operations[] = {
	{"send", IBV_WR_SEND},
	{"send with immediate", IBV_WR_SEND_WITH_IMM},
	{"send with invalidate", IBV_WR_SEND_WITH_INV},
	{"write", IBV_WR_RDMA_WRITE},
	{"write with immediate", IBV_WR_RDMA_WRITE_WITH_IMM},
	{"read", IBV_WR_RDMA_READ},
	{"fetch-add", IBV_WR_ATOMIC_FETCH_AND_ADD},
	{"compare-swap", IBV_WR_ATOMIC_CMP_AND_SWP},
	{"bind", IBV_WR_BIND_MW},
	{"invalidate", IBV_WR_LOCAL_INV},
};

ALWAYS_INLINE void check(int error, const char *action)
{
	if (__builtin_expect(error, 0))
		errx(1, "%s: %s", action, strerror(error));
}

static void *created(void *object, const char *action)
{
	if (!object)
		err(1, "%s", action);
	return object;
}

/* Setting up. */

/* Debian 12's header lacks the bit, and its libefa never sets it. */
static bool efa_can_write(void)
{
	struct efadv_device_attr attr;

	return !efadv_query_device(port.context, &attr, sizeof(attr)) && attr.device_caps & 1 << 3;
}

static struct ibv_qp *create_qp(unsigned max_inline, bool windows)
{
	uint64_t ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;

	if (plan.srd)
		ops |= IBV_QP_EX_WITH_RDMA_READ;
	if (plan.srd ? efa_can_write() : plan.transport != IBV_QPT_UD)
		ops |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (plan.transport == IBV_QPT_RC)
		ops |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
	if (windows)
		ops |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = plan.cq,
		.recv_cq = plan.cq,
		.srq = plan.srq,
		.cap = {DEPTH, DEPTH, is_efa ? EFA_SGES : MAX_SGE, is_efa ? EFA_SGES : MAX_SGE, max_inline},
		.qp_type = plan.transport,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = plan.pd,
		.send_ops_flags = ops,
	};
	struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};

	if (plan.srd)
		return created(efadv_create_qp_ex(port.context, &attr, &srd, sizeof(srd)), "create SRD QP");
	return created(ibv_create_qp_ex(port.context, &attr), "create QP");
}

static struct ibv_ah_attr path_to_self(void)
{
	return (struct ibv_ah_attr){
		.dlid = port.attr.lid,
		.port_num = port.number,
		.is_global = port.attr.link_layer != IBV_LINK_LAYER_INFINIBAND,
		.grh = {.dgid = port.gid, .sgid_index = port.gid_index, .hop_limit = 64},
	};
}

static void bring_up(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = port.number, .qkey = QKEY, .ah_attr = path_to_self(),
				   .path_mtu = port.attr.active_mtu, .dest_qp_num = peer->qp_num};
	bool datagram = plan.ah;

	check(datagram ? ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) : rc_init(&port, qp),
	      "initialize QP");
	if (plan.transport == IBV_QPT_RC) {
		check(rc_connect(&port, qp, 0, rc_endpoint_of(&port, peer, 0)), "connect");
		return;
	}
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)),
	      "make QP ready to receive");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "make QP ready to send");
}

static void create_cq(void)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = is_efa ? plan.pairs * 4 * DEPTH : CQ_SIZE,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM,
		.comp_mask = lock_free ? IBV_CQ_INIT_ATTR_MASK_FLAGS : 0,
		.flags = lock_free ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0,
	};

	if (has_extended_poll) {
		plan.cq_ex = created(ibv_create_cq_ex(port.context, &attr), "create CQ");
		plan.cq = ibv_cq_ex_to_cq(plan.cq_ex);
	} else {
		plan.cq = created(ibv_create_cq(port.context, CQ_SIZE, NULL, NULL, 0), "create CQ");
	}
}

static bool read_queues(const char *line)
{
	char transport[4];
	unsigned shared, looped, max_inline;

	if (plan.pd || sscanf(line, "queues %3s %u %u %u %u %u %u %u %u", transport, &plan.pairs, &shared, &looped, &plan.plain,
			      &plan.late, &max_inline, &plan.slots, &plan.slot_size) != 9)
		return false;
	plan.dc = !strcmp(transport, "DCI");
	plan.srd = !strcmp(transport, "SRD");
	plan.transport = !strcmp(transport, "RC") ? IBV_QPT_RC : !strcmp(transport, "UC") ? IBV_QPT_UC : !strcmp(transport, "UD") ? IBV_QPT_UD :
			 plan.dc || plan.srd ? IBV_QPT_DRIVER : 0;
	if (!plan.transport || plan.pairs > MAX_PAIRS || plan.slots > MAX_REQUESTS)
		return false;
	size_t size = plan.slots * (2ul * plan.slot_size + HEADROOM);
	int access = is_efa ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : RC_ACCESS | IBV_ACCESS_MW_BIND;

	plan.requests_end = requests;
	plan.steps_end = steps;
	plan.pd = created(ibv_alloc_pd(port.context), "allocate PD");
	plan.mr = created(ibv_reg_mr(plan.pd, created(valloc(size), "allocate"), size, access), "register");
	if (plan.plain)
		plan.plain_memory = created(valloc(size), "allocate");
	create_cq();
	if (shared)
		plan.srq = created(ibv_create_srq(plan.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, MAX_SGE, 0}}), "create SRQ");
	if (plan.transport == IBV_QPT_UD || plan.transport == IBV_QPT_DRIVER) {
		struct ibv_ah_attr path = path_to_self();

		plan.ah = created(ibv_create_ah(plan.pd, &path), "create AH");
	}
	for (unsigned i = 0; i < plan.pairs; i++) {
		if (plan.dc) {
			plan.senders[i] = created(dc_initiator(&port, plan.pd, plan.cq, (struct ibv_qp_cap){DEPTH, 0, MAX_SGE, 0, max_inline}), "create DCI");
			plan.receivers[i] = created(dc_target(&port, plan.pd, plan.cq, plan.srq, DC_KEY), "create DCT");
			continue;
		}
		plan.senders[i] = create_qp(max_inline, looped);
		plan.receivers[i] = looped ? plan.senders[i] : create_qp(max_inline, false);
		bring_up(plan.senders[i], plan.receivers[i]);
		if (!looped)
			bring_up(plan.receivers[i], plan.senders[i]);
	}
	return true;
}

static bool read_step(const char *line)
{
	unsigned pair, completions;

	if (sscanf(line, "step %u %u", &pair, &completions) != 2 || pair >= plan.pairs || completions > MAX_POLL ||
	    plan.steps_end == steps + MAX_REQUESTS)
		return false;
	*plan.steps_end++ = (struct step){.sender = plan.senders[pair], .sender_ex = ibv_qp_to_qp_ex(plan.senders[pair]),
					  .receiver = plan.receivers[pair], .completions = completions,
					  .first = plan.requests_end, .end = plan.requests_end};
	if (plan.dc)
		plan.steps_end[-1].initiator = mlx5dv_qp_ex_from_ibv_qp_ex(plan.steps_end[-1].sender_ex);
	return true;
}

/* Fills list with count equal pieces of the size bytes at data. */
static void split(struct ibv_sge *list, unsigned count, unsigned char *data, unsigned size)
{
	for (unsigned i = 0; i < count; i++)
		list[i] = (struct ibv_sge){(uintptr_t)data + size * i / count, size * (i + 1) / count - size * i / count, plan.mr->lkey};
}

static bool is_atomic(int opcode)
{
	return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

static void set_operands(struct request *r, const struct step *step)
{
	struct ibv_send_wr *wr = &r->send;
	uintptr_t remote = (uintptr_t)r->remote_data;
	bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;

	r->ah = plan.ah;
	r->remote_qpn = step->receiver->qp_num;
	plan.one_sided |= !is_send;
	if (plan.ah && !plan.dc && is_send) {
		wr->wr.ud.ah = plan.ah;
		wr->wr.ud.remote_qpn = step->receiver->qp_num;
		wr->wr.ud.remote_qkey = QKEY;
	} else if (is_atomic(wr->opcode)) {
		wr->wr.atomic.remote_addr = remote;
		wr->wr.atomic.rkey = plan.mr->rkey;
		wr->wr.atomic.compare_add = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? OPERAND : 0;
		wr->wr.atomic.swap = OPERAND;
	} else {
		wr->wr.rdma.remote_addr = remote;
		wr->wr.rdma.rkey = plan.mr->rkey;
	}
	if (wr->opcode == IBV_WR_BIND_MW) {
		wr->bind_mw.mw = created(ibv_alloc_mw(plan.pd, IBV_MW_TYPE_2), "allocate MW");
		wr->bind_mw.rkey = plan.window_key = ibv_inc_rkey(wr->bind_mw.mw->rkey);
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){plan.mr, remote, plan.slot_size, IBV_ACCESS_REMOTE_WRITE};
	}
	if (wr->opcode == IBV_WR_LOCAL_INV || wr->opcode == IBV_WR_SEND_WITH_INV)
		wr->invalidate_rkey = plan.window_key;
	else
		wr->imm_data = htobe32(OPERAND);
}

static void add_receive(struct request *r, struct step *step, uint64_t id)
{
	unsigned header = plan.transport == IBV_QPT_UD ? GRH_SIZE : 0;
	unsigned count = r->send.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && !is_efa ? 0 : r->send.num_sge;

	split(r->scatter, count, r->remote_data - header, header + r->size);
	r->receive = (struct ibv_recv_wr){.wr_id = id, .sg_list = r->scatter, .num_sge = count};
	*(step->receives ? &step->last_receive->next : &step->receives) = &r->receive;
	step->last_receive = &r->receive;
}

static bool read_request(const char *line)
{
	unsigned id, receive_id, size, sges, is_inline, signaled, op = 0;
	char name[32];

	if (sscanf(line, "request %u %u %u %u %u %u %31[^\n]", &id, &receive_id, &size, &sges, &is_inline, &signaled, name) != 7)
		return false;
	while (op < COUNT(operations) && strcmp(name, operations[op].name))
		op++;
	if (op == COUNT(operations) || !plan.pd || plan.steps_end == steps || plan.requests_end == requests + plan.slots ||
	    size > plan.slot_size || sges > MAX_SGE)
		return false;
	struct step *step = plan.steps_end - 1;
	struct request *r = plan.requests_end++;
	unsigned char *slot = (unsigned char *)plan.mr->addr + (r - requests) * (2ul * plan.slot_size + HEADROOM);

	*r = (struct request){
		.send = {.wr_id = id, .sg_list = r->local, .num_sge = is_inline ? 1 : sges, .opcode = operations[op].opcode,
			 .send_flags = (signaled ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0)},
		.layout = is_inline ? INLINE : sges == 1 ? ONE_SGE : SGE_LIST,
		.size = size,
		.local_data = slot,
		.user_data = plan.plain ? plan.plain_memory + (slot - (unsigned char *)plan.mr->addr) : slot,
		.remote_data = slot + plan.slot_size + HEADROOM,
	};
	r->user_target = receive_id ? r->user_data + plan.slot_size + HEADROOM : r->remote_data;
	split(r->local, r->send.num_sge, r->local_data, size);
	set_operands(r, step);
	if (receive_id)
		add_receive(r, step, receive_id);
	if (r != step->first)
		r[-1].send.next = &r->send;
	step->end = r + 1;
	plan.opcode = r == requests || plan.opcode == (int)r->send.opcode ? (int)r->send.opcode : MIXED;
	plan.layout = r == requests || plan.layout == r->layout ? r->layout : MIXED;
	return true;
}

static void tear_down(void)
{
	void *memory = plan.mr->addr;

	for (struct request *r = requests; r < plan.requests_end; r++)
		if (r->send.opcode == IBV_WR_BIND_MW)
			check(ibv_dealloc_mw(r->send.bind_mw.mw), "free MW");
	for (unsigned i = 0; i < plan.pairs; i++) {
		check(plan.receivers[i] == plan.senders[i] ? 0 : ibv_destroy_qp(plan.receivers[i]), "destroy QP");
		check(ibv_destroy_qp(plan.senders[i]), "destroy QP");
	}
	check(plan.srq ? ibv_destroy_srq(plan.srq) : 0, "destroy SRQ");
	check(plan.ah ? ibv_destroy_ah(plan.ah) : 0, "destroy AH");
	check(ibv_destroy_cq(plan.cq), "destroy CQ");
	check(ibv_dereg_mr(plan.mr), "deregister");
	check(ibv_dealloc_pd(plan.pd), "free PD");
	free(memory);
	free(plan.plain_memory);
	memset(&plan, 0, sizeof(plan));
}

/*
 * A lap. A program on the ibv_wr functions names its operation in its code, so the lap
 * is compiled once for each kind of request, and only a mixed plan chooses as it goes.
 */

/* A plan has at most one of these. A PLAIN one has lone reads, writes or sends, of one SGE. */
enum setting { CONNECTED, DATAGRAM, SCALABLE, DYNAMIC, PLAIN, LATE };

ALWAYS_INLINE void build(struct ibv_qp_ex *qp, const struct request *r, int opcode, int layout, enum setting setting,
			 struct mlx5dv_qp_ex *initiator, uint32_t target)
{
	const struct ibv_send_wr *wr = &r->send;

	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags; /* librxe needs IBV_SEND_INLINE here too */
	switch (opcode == MIXED ? (int)wr->opcode : opcode) {
	case IBV_WR_SEND: ibv_wr_send(qp); break;
	case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(qp, wr->imm_data); break;
	case IBV_WR_SEND_WITH_INV: ibv_wr_send_inv(qp, wr->invalidate_rkey); break;
	case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr); break;
	case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data); break;
	case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr); break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		break;
	case IBV_WR_BIND_MW: ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info); return;
	case IBV_WR_LOCAL_INV: ibv_wr_local_inv(qp, wr->invalidate_rkey); return;
	default: __builtin_unreachable();
	}
	if (setting == DYNAMIC)
		mlx5dv_wr_set_dc_addr(initiator, plan.ah, target, DC_KEY);
	if (setting == DATAGRAM || setting == SCALABLE)
		ibv_wr_set_ud_addr(qp, r->ah, r->remote_qpn, QKEY);
	switch (layout == MIXED ? r->layout : layout) {
	case INLINE: ibv_wr_set_inline_data(qp, r->local_data, r->size); break;
	case ONE_SGE: ibv_wr_set_sge(qp, r->local->lkey, r->local->addr, r->local->length); break;
	default: ibv_wr_set_sge_list(qp, wr->num_sge, r->local);
	}
}

ALWAYS_INLINE void check_status(enum ibv_wc_status status)
{
	if (__builtin_expect(status != IBV_WC_SUCCESS, 0))
		errx(1, "a request failed: %s", ibv_wc_status_str(status));
}

/* Both polls take at most want completions, add them to tally, and return their number. */
ALWAYS_INLINE int poll_array(int want, uint64_t *tally)
{
	static struct ibv_wc completions[MAX_POLL];
	int count = ibv_poll_cq(plan.cq, want, completions);

	check(count < 0 ? EIO : 0, "poll");
	for (const struct ibv_wc *wc = completions; wc < completions + count; wc++) {
		check_status(wc->status);
		*tally += wc->wr_id;
		if (wc->wr_id & ID_RECEIVE) {
			*tally += wc->byte_len;
			if (wc->wr_id & ID_IMMEDIATE)
				*tally += be32toh(wc->imm_data);
		}
	}
	return count;
}

ALWAYS_INLINE int poll_extended(int want, uint64_t *tally)
{
	static struct ibv_poll_cq_attr no_options;
	struct ibv_cq_ex *cq = plan.cq_ex;
	int count = 0, error = ibv_start_poll(cq, &no_options);

	if (error == ENOENT)
		return 0;
	check(error, "poll");
	do {
		uint64_t id = cq->wr_id;

		check_status(cq->status);
		*tally += id;
		if (id & ID_RECEIVE) {
			*tally += ibv_wc_read_byte_len(cq);
			if (id & ID_IMMEDIATE)
				*tally += be32toh(ibv_wc_read_imm_data(cq));
		}
	} while (++count < want && !ibv_next_poll(cq)); /* an error shows as a wrong tally, or in the next poll */
	ibv_end_poll(cq);
	return count;
}

ALWAYS_INLINE uint64_t lap_as(bool builders, bool extended_poll, int opcode, int layout, enum setting setting)
{
	struct ibv_send_wr *bad_send;
	struct ibv_recv_wr *bad_receive;
	uint64_t tally = 0;

	for (const struct step *step = steps; step < plan.steps_end; step++) {
		if (setting == PLAIN && opcode != IBV_WR_RDMA_READ)
			memcpy(step->first->local_data, step->first->user_data, step->first->size);
		if (setting == LATE) /* An empty poll costs the same before the post as after it. */
			check((extended_poll ? poll_extended(1, &tally) : poll_array(1, &tally)) ? EEXIST : 0, "poll an empty CQ");
		if (step->receives)
			check(plan.srq ? ibv_post_srq_recv(plan.srq, step->receives, &bad_receive) :
					 ibv_post_recv(step->receiver, step->receives, &bad_receive), "post receive");
		if (builders) {
			struct ibv_qp_ex *qp = step->sender_ex;
			struct mlx5dv_qp_ex *initiator = step->initiator;
			uint32_t target = step->receiver->qp_num;

			ibv_wr_start(qp);
			for (const struct request *r = step->first; r < step->end; r++)
				build(qp, r, opcode, layout, setting, initiator, target);
			check(ibv_wr_complete(qp), "post send");
		} else {
			check(ibv_post_send(step->sender, &step->first->send, &bad_send), "post send");
		}
		for (int want = step->completions; want;) {
			int count = extended_poll ? poll_extended(want, &tally) : poll_array(want, &tally);

			if (!count)
				sched_yield(); /* on one CPU, spinning would keep rxe's worker from running */
			want -= count;
		}
		if (setting == PLAIN && opcode == IBV_WR_RDMA_READ)
			memcpy(step->first->user_data, step->first->local_data, step->first->size);
		if (setting == PLAIN && opcode == IBV_WR_SEND)
			memcpy(step->first->user_target, step->first->remote_data, step->first->size);
	}
	return tally;
}

ALWAYS_INLINE uint64_t lap_by_layout(bool extended_poll, int opcode, enum setting setting)
{
	switch (plan.layout) {
	case INLINE: return lap_as(true, extended_poll, opcode, INLINE, setting);
	case ONE_SGE: return lap_as(true, extended_poll, opcode, ONE_SGE, setting);
	case SGE_LIST: return lap_as(true, extended_poll, opcode, SGE_LIST, setting);
	default: return lap_as(true, extended_poll, opcode, MIXED, setting);
	}
}

ALWAYS_INLINE uint64_t lap_by_opcode(bool builders, bool extended_poll, enum setting setting)
{
#define CASE(opcode) \
	case opcode: return lap_by_layout(extended_poll, opcode, setting)

	if (!builders)
		return lap_as(false, extended_poll, MIXED, MIXED, setting);
	switch (plan.opcode) {
		CASE(IBV_WR_SEND);
		CASE(IBV_WR_SEND_WITH_IMM);
	}
	if (setting != DATAGRAM) {
		switch (plan.opcode) {
			CASE(IBV_WR_RDMA_WRITE);
			CASE(IBV_WR_RDMA_WRITE_WITH_IMM);
			CASE(IBV_WR_RDMA_READ);
			CASE(IBV_WR_ATOMIC_FETCH_AND_ADD);
			CASE(IBV_WR_ATOMIC_CMP_AND_SWP);
		}
	}
	return lap_as(true, extended_poll, MIXED, MIXED, setting);
}

ALWAYS_INLINE uint64_t lap_by_setting(bool builders, bool extended_poll)
{
	if (plan.plain && plan.opcode == IBV_WR_RDMA_READ)
		return lap_as(builders, extended_poll, IBV_WR_RDMA_READ, ONE_SGE, PLAIN);
	if (plan.plain && plan.opcode == IBV_WR_SEND)
		return lap_as(builders, extended_poll, IBV_WR_SEND, ONE_SGE, PLAIN);
	if (plan.plain)
		return lap_as(builders, extended_poll, IBV_WR_RDMA_WRITE, ONE_SGE, PLAIN);
	if (plan.late)
		return lap_by_opcode(builders, extended_poll, LATE);
	if (!plan.ah)
		return lap_by_opcode(builders, extended_poll, CONNECTED);
	if (builders && plan.dc)
		return lap_by_opcode(builders, extended_poll, DYNAMIC);
	return lap_by_opcode(builders, extended_poll, DATAGRAM);
}

static uint64_t lap_post_poll(void) { return lap_by_setting(false, false); }
static uint64_t lap_wr_poll(void) { return lap_by_setting(true, false); }
static uint64_t lap_post_start(void) { return lap_by_setting(false, true); }
static uint64_t lap_wr_start(void) { return lap_by_setting(true, true); }

static uint64_t srd_post_poll(void) { return lap_by_opcode(false, false, SCALABLE); }
static uint64_t srd_wr_poll(void) { return lap_by_opcode(true, false, SCALABLE); }
static uint64_t srd_post_start(void) { return lap_by_opcode(false, true, SCALABLE); }
static uint64_t srd_wr_start(void) { return lap_by_opcode(true, true, SCALABLE); }

/* Running and checking. */

static void reset_data(const struct request *r)
{
	unsigned char *source = r->send.opcode == IBV_WR_RDMA_READ ? r->remote_data : r->user_data;

	memset(r->user_data, 0, r->size);
	memset(r->user_target, 0, r->size);
	memset(r->local_data, 0, r->size);
	memset(r->remote_data, 0, r->size);
	memset(source, 1 + (r - requests) % 255, r->size);
}

static bool data_arrived(const struct request *r, uint64_t laps)
{
	uint64_t old = *(uint64_t *)r->local_data, new = *(uint64_t *)r->remote_data;

	switch (r->send.opcode) {
	case IBV_WR_ATOMIC_FETCH_AND_ADD: return new == laps * OPERAND && old == new - OPERAND;
	case IBV_WR_ATOMIC_CMP_AND_SWP: return new == OPERAND && old == OPERAND;
	default: return !memcmp(r->user_data, r->user_target, r->size);
	}
}

static void run_way(const char *name, uint64_t (*lap)(void), unsigned laps)
{
	for (const struct request *r = requests; r < plan.requests_end; r++)
		reset_data(r);
	print_laps(name, lap, laps);
	for (const struct request *r = requests; r < plan.requests_end; r++)
		if (!data_arrived(r, laps + 1))
			errx(1, "%s: the data of request %td did not arrive", name, r - requests);
}

static bool read_run(const char *line)
{
	unsigned laps;

	if (sscanf(line, "run %u", &laps) != 1 || !plan.pd)
		return false;
	bool srd = plan.srd;
	bool has_post_send = !plan.dc && !(srd && plan.one_sided); /* libefa's only sends */

	if (has_post_send)
		run_way("post_send, poll_cq", srd ? srd_post_poll : lap_post_poll, laps);
	run_way("wr, poll_cq", srd ? srd_wr_poll : lap_wr_poll, laps);
	if (has_extended_poll && has_post_send)
		run_way("post_send, start_poll", srd ? srd_post_start : lap_post_start, laps);
	if (has_extended_poll)
		run_way("wr, start_poll", srd ? srd_wr_start : lap_wr_start, laps);
	tear_down();
	end_result();
	return true;
}

int main(int argc, char **argv)
{
	const char *usage = "usage: request_bench [-l] [-p] DEVICE <PLANS";
	char line[128];

	for (int option; (option = getopt(argc, argv, "lp")) != -1;) {
		switch (option) {
		case 'l': lock_free = true; break;
		case 'p': has_extended_poll = false; break;
		default: errx(2, "%s", usage);
		}
	}
	if (optind != argc - 1)
		errx(2, "%s", usage);
	buffer_output();
	setenv("MLX5_SINGLE_THREADED", lock_free ? "1" : "0", 1);
	/* By default small messages arrive inside their completions, and libmlx5 spends instructions on copying them out. */
	setenv("MLX5_SCATTER_TO_CQE", "0", 1);
	check(rc_open(&port, argv[optind], 1, -1), "open device");
	is_efa = !efadv_query_device(port.context, &(struct efadv_device_attr){0}, sizeof(struct efadv_device_attr));
	while (fgets(line, sizeof(line), stdin))
		if (!read_request(line) && !read_step(line) && !read_queues(line) && !read_run(line))
			errx(2, "this line is malformed, out of place or past a limit: %s", line);
	return 0;
}
