/*
 * dc_exact has one DC initiator of libmlx5 make random requests of several targets, and compares all of memory with what
 * each request should have left. Some requests have a wrong key: they must change nothing, and fail only the initiator.
 *
 *     dc_exact REQUESTS
 */
#include <sched.h>

#include "dc.h"
#include "loopback.h"

enum { TARGETS = 3, HALF = 4096, LONGEST = 1500, KEY_SHIFT = 31 };

/* The first half is local, and the second remote. */
static _Alignas(4096) unsigned char memory[2 * HALF], expected[2 * HALF];
static struct ibv_mr *region;
static struct ibv_srq *shared;
static struct ibv_qp *initiator, *targets[TARGETS];
static struct ibv_ah *route;

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		sched_yield();
	NEED(count == 1);
	return wc;
}

static uint64_t key_of(int target) { return (target + 1ull) << KEY_SHIFT; }

static void apply(const struct ibv_send_wr *wr, unsigned local, unsigned remote, unsigned size)
{
	uint64_t *word = (uint64_t *)(expected + remote);

	switch (wr->opcode) {
	case IBV_WR_RDMA_READ: memcpy(expected + local, expected + remote, size); break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		memcpy(expected + local, word, size);
		*word += wr->wr.atomic.compare_add;
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		memcpy(expected + local, word, size);
		*word = *word == wr->wr.atomic.compare_add ? wr->wr.atomic.swap : *word;
		break;
	default: memcpy(expected + remote, expected + local, size);
	}
}

static void request(void)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
	};
	unsigned kind = random() % COUNT(opcodes), target = random() % TARGETS;
	int uses_receive = kind < 3, may_inline = kind < 4, atomic = kind > 4, wrong_key = random() % 25 == 0;
	unsigned size = atomic ? 8 : 2 + random() % (random() % 2 ? MAX_INLINE - 1 : LONGEST);
	unsigned local = random() % (HALF - size) & ~7u, remote = HALF + (random() % (HALF - size) & ~7u);
	uintptr_t base = (uintptr_t)memory;
	struct ibv_sge list[2] = {{base + local, size, region->lkey}}, scatter = {base + remote, size, region->lkey};
	struct ibv_send_wr wr = {
		.wr_id = random(), .sg_list = list, .num_sge = 1, .opcode = opcodes[kind], .send_flags = IBV_SEND_SIGNALED,
		.imm_data = random(), .wr.rdma = {base + remote, region->rkey},
	};
	struct dc_dest to = {route, targets[target]->qp_num, key_of(target) ^ (uint64_t)wrong_key << random() % 64};

	for (unsigned i = 0; i < size; i++)
		memory[local + i] = expected[local + i] = random();
	if (atomic) {
		wr.wr.atomic.rkey = region->rkey;
		wr.wr.atomic.compare_add = random() % 2 ? *(uint64_t *)(memory + remote) : (uint64_t)random();
		wr.wr.atomic.swap = random();
	} else if (may_inline && size <= MAX_INLINE && random() % 2) {
		wr.send_flags |= IBV_SEND_INLINE;
	} else if (random() % 2) {
		list[0].length = size / 2;
		list[wr.num_sge++] = (struct ibv_sge){base + local + size / 2, size - size / 2, region->lkey};
	}
	struct ibv_recv_wr receive = {.wr_id = wr.wr_id, .sg_list = &scatter, .num_sge = 1}, *bad;

	NEED(!uses_receive || wrong_key || !ibv_post_srq_recv(shared, &receive, &bad));
	NEED(!dc_post(initiator, to, &wr));
	struct ibv_wc wc = next_completion(sends);

	NEED(wc.wr_id == wr.wr_id && wc.status == (wrong_key ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS));
	if (wrong_key) {
		NEED(!dc_activate(&port, initiator, 16));
	} else {
		apply(&wr, local, remote, size);
		if (uses_receive) {
			wc = next_completion(receives);
			NEED(wc.status == IBV_WC_SUCCESS && wc.wr_id == wr.wr_id && wc.byte_len == size && wc.qp_num == to.target);
			NEED(wr.opcode == IBV_WR_SEND ? !(wc.wc_flags & IBV_WC_WITH_IMM) : wc.imm_data == wr.imm_data);
		}
	}
	NEED(!memcmp(memory, expected, sizeof(memory)));
}

int main(int argc, char **argv)
{
	NEED(argc == 2);
	open_device();
	struct ibv_ah_attr path = dc_path(&port, port.gid, port.attr.lid);

	NEED((route = ibv_create_ah(pd, &path)) && (region = ibv_reg_mr(pd, memory, sizeof(memory), RC_ACCESS)));
	NEED((shared = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}})));
	NEED((initiator = dc_initiator(&port, pd, sends, (struct ibv_qp_cap){.max_send_wr = DEPTH, .max_send_sge = 2, .max_inline_data = MAX_INLINE})));
	for (int i = 0; i < TARGETS; i++)
		NEED((targets[i] = dc_target(&port, pd, receives, shared, key_of(i))));
	for (int left = atoi(argv[1]); left > 0; left--)
		request();
	for (int i = 0; i < TARGETS; i++)
		NEED(!ibv_destroy_qp(targets[i]));
	return 0;
}
