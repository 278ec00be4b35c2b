/*
 * exact checks a device byte for byte through libibverbs, which the stock programs
 * do not: they look at one byte in each page, if any. It mirrors seeded random
 * requests in a shadow buffer, then walks the failure paths.
 *
 *	exact [REQUESTS]	1000 by default, and half as many again through an SRQ
 *
 * It uses the first device, and exits with 1 at the first difference.
 */
#include "loopback.h"

/* The first half of the buffer is local, the second remote. Each has a slot for each piece. */
enum { SLOT = 32768, SIZE = 2 * PIECES * SLOT, PAGE = 4096 };

static const uint64_t iova = 0x5500000123; /* has the buffer's offset in its page */
static unsigned char *memory, shadow[SIZE];
static struct ibv_mr *local_mr, *remote_mr;

static size_t offset_of(struct ibv_sge piece)
{
	return piece.addr - (uintptr_t)memory;
}

/* Cuts size bytes into at most count pieces, at random places in one half of the buffer. */
static int cut(struct ibv_sge *list, int half, int size, int count)
{
	int n = 0;

	for (; size > 0; n++) {
		int length = n == count - 1 ? size : 1 + rand() % size;
		unsigned char *start = memory + (half * PIECES + n) * SLOT + rand() % (SLOT - length - 8);

		list[n] = (struct ibv_sge){(uintptr_t)start, length, local_mr->lkey};
		size -= length;
	}
	return n;
}

static void mirror(const struct ibv_sge *to, int to_count, const struct ibv_sge *from, int from_count)
{
	unsigned char data[SLOT], *p = data;

	for (int i = 0; i < from_count; p += from[i++].length)
		memcpy(p, shadow + offset_of(from[i]), from[i].length);
	p = data;
	for (int i = 0; i < to_count; p += to[i++].length)
		memcpy(shadow + offset_of(to[i]), p, to[i].length);
}

static void mirror_atomic(struct ibv_send_wr *wr, size_t offset)
{
	uint64_t *cell = (uint64_t *)(shadow + offset);
	uint64_t operand = rand() % 2 ? *cell : (uint64_t)rand(), swap = rand();

	wr->wr.atomic = (typeof(wr->wr.atomic)){iova + offset, operand, swap, remote_mr->rkey};
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		*cell += operand;
	else if (*cell == operand)
		*cell = swap;
}

static const struct operation {
	enum ibv_wr_opcode opcode;
	int sends, immediate, fetches, atomic;
} operations[] = {
	{IBV_WR_SEND, .sends = 1},
	{IBV_WR_SEND_WITH_IMM, .sends = 1, .immediate = 1},
	{IBV_WR_RDMA_WRITE, .sends = 0},
	{IBV_WR_RDMA_WRITE_WITH_IMM, .immediate = 1},
	{IBV_WR_RDMA_READ, .fetches = 1},
	{IBV_WR_ATOMIC_FETCH_AND_ADD, .fetches = 1, .atomic = 1},
	{IBV_WR_ATOMIC_CMP_AND_SWP, .fetches = 1, .atomic = 1},
};

static void random_request(uint64_t id)
{
	static const int limits[] = {70, MAX_INLINE, 20000};
	struct operation op = operations[rand() % COUNT(operations)];
	int size = op.atomic ? 8 : rand() % limits[rand() % COUNT(limits)];
	struct ibv_sge near[PIECES] = {0}, far[PIECES] = {0};
	int near_count = cut(near, 0, size, op.atomic ? 1 : PIECES), far_count = cut(far, 1, size, op.sends ? PIECES : 1);

	if (op.atomic)
		far[0].addr = (far[0].addr + 7) & ~7ul;
	struct ibv_send_wr wr = {.wr_id = id, .opcode = op.opcode, .sg_list = near, .num_sge = near_count,
				 .imm_data = rand(), .wr.rdma = {iova + offset_of(far[0]), remote_mr->rkey}};

	if (!op.fetches && size <= MAX_INLINE && rand() % 2)
		wr.send_flags = IBV_SEND_INLINE;
	if (op.fetches)
		mirror(near, near_count, far, far_count);
	else
		mirror(far, far_count, near, near_count);
	if (op.atomic)
		mirror_atomic(&wr, offset_of(far[0]));

	int consumes = op.sends || op.immediate, receiver_late = id % 50 == 0;

	if (receiver_late)
		post(a, wr);
	if (consumes)
		post_receive(b, id, far, op.sends ? far_count : 0);
	if (!receiver_late)
		post(a, wr);
	struct ibv_wc wc = next(sends);

	NEED(wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
	if (consumes) {
		wc = next(receives);
		NEED(wc.status == IBV_WC_SUCCESS && wc.wr_id == id && (int)wc.byte_len == size && wc.qp_num == b->qp_num);
		NEED(!(wc.wc_flags & IBV_WC_WITH_IMM) == !op.immediate && (!op.immediate || wc.imm_data == wr.imm_data));
	}
	NEED(!memcmp(memory, shadow, SIZE));
}

static void random_requests(struct ibv_srq *srq, int count)
{
	new_pair(srq, RNR_FOR_EVER);
	for (int i = 0; i < count; i++)
		random_request(i);
}

static void failure_paths(void)
{
	struct ibv_sge good = {(uintptr_t)memory, 100, local_mr->lkey}, bad_key = good, too_short = good;

	bad_key.lkey ^= 1;
	too_short.length--;
	new_pair(NULL, RNR_FOR_EVER);
	NEED(outcome(IBV_WR_RDMA_WRITE, bad_key, iova, remote_mr->rkey) == IBV_WC_LOC_PROT_ERR);
	NEED(outcome(IBV_WR_RDMA_WRITE, good, iova, remote_mr->rkey) == IBV_WC_WR_FLUSH_ERR);
	new_pair(NULL, RNR_FOR_EVER);
	NEED(outcome(IBV_WR_RDMA_WRITE, good, iova + SIZE - 99, remote_mr->rkey) == IBV_WC_REM_ACCESS_ERR);
	new_pair(NULL, RNR_FOR_EVER);
	NEED(outcome(IBV_WR_RDMA_READ, good, good.addr, local_mr->rkey) == IBV_WC_REM_ACCESS_ERR);
	new_pair(NULL, 2);
	NEED(outcome(IBV_WR_SEND, good, 0, 0) == IBV_WC_RNR_RETRY_EXC_ERR);
	new_pair(NULL, RNR_FOR_EVER);
	post_receive(b, 0, &too_short, 1);
	post_receive(b, 1, &too_short, 1);
	NEED(outcome(IBV_WR_SEND, good, 0, 0) == IBV_WC_REM_INV_REQ_ERR);
	NEED(next(receives).status == IBV_WC_LOC_LEN_ERR && next(receives).status == IBV_WC_WR_FLUSH_ERR);
	new_pair(NULL, RNR_FOR_EVER);
	NEED(!ibv_destroy_qp(b));
	NEED(outcome(IBV_WR_SEND, good, 0, 0) == IBV_WC_RETRY_EXC_ERR);
	NEED(!memcmp(memory, shadow, SIZE));
}

int main(int argc, char **argv)
{
	int count = argc > 1 ? atoi(argv[1]) : 1000;

	NEED(count > 0);
	open_device();
	NEED((memory = aligned_alloc(PAGE, SIZE + PAGE)));
	memory += iova % PAGE;
	for (int i = SIZE - 1; i >= 0; i--) /* backwards, so that pages are not adjacent in RAM */
		memory[i] = shadow[i] = rand();
	NEED((remote_mr = ibv_reg_mr_iova(pd, memory, SIZE, iova, RC_ACCESS)));
	NEED((local_mr = ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_LOCAL_WRITE)));
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, PIECES, 0}});

	NEED(srq);
	random_requests(NULL, count);
	random_requests(srq, count / 2);
	failure_paths();
	puts("ok");
	return 0;
}
