/*
 * repeated_read shows what a responder does with a read request that arrives
 * again, as one does after its answer was lost, once another request has come
 * between the two.
 *
 *	repeated_read write|empty-send|empty-write
 *
 * The argument names that other request. The program repeats the read by taking
 * its requester back to the read's sequence number, so it needs no lossy link.
 * It prints the status of the repeated read, and exits with 1 unless the read
 * brought the right bytes. After an empty write, Linux 6.12's rxe warns and
 * answers "remote access error".
 */
#include "loopback.h"

static char memory[3][8] = {"source"};

int main(int argc, char **argv)
{
	const char *between = argc == 2 ? argv[1] : "";
	int sends_nothing = !strcmp(between, "empty-send"), writes = !strcmp(between, "write");

	if (!sends_nothing && !writes && strcmp(between, "empty-write")) {
		fputs("usage: repeated_read write|empty-send|empty-write\n", stderr);
		return 2;
	}
	open_device();
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory), RC_ACCESS);

	NEED(mr);
	a = new_qp(IBV_QPT_RC, NULL);
	b = new_qp(IBV_QPT_RC, NULL);
	NEED(!rc_init(&port, a) && !rc_connect(&port, a, 0, rc_endpoint_of(&port, b, 0)));
	NEED(!rc_init(&port, b) && !rc_connect(&port, b, 0, rc_endpoint_of(&port, a, 0)));

	struct ibv_sge target = {(uintptr_t)memory[1], sizeof(memory[1]), mr->lkey};

	NEED(outcome(IBV_WR_RDMA_READ, target, (uintptr_t)memory[0], mr->rkey) == IBV_WC_SUCCESS);
	post_receive(b, 0, NULL, 0);
	post(a, (struct ibv_send_wr){.opcode = sends_nothing ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM,
				     .sg_list = &target, .num_sge = writes, .wr.rdma = {(uintptr_t)memory[2], mr->rkey}});
	NEED(next(sends).status == IBV_WC_SUCCESS);

	/* It takes two resets for Linux 6.12's rxe to forget the earlier requests. */
	for (int i = 0; i < 2; i++)
		NEED(!ibv_modify_qp(a, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE));
	NEED(!rc_init(&port, a) && !rc_connect(&port, a, 0, rc_endpoint_of(&port, b, 0)));
	memset(memory[1], 0, sizeof(memory[1]));
	enum ibv_wc_status status = outcome(IBV_WR_RDMA_READ, target, (uintptr_t)memory[0], mr->rkey);

	printf("a read that is repeated after %s: %s\n", between, ibv_wc_status_str(status));
	return status != IBV_WC_SUCCESS || strcmp(memory[0], memory[1]);
}
