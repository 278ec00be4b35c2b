/*
 * mlx5_replay posts a script of requests through libmlx5, on one queue pair that
 * is connected to itself, or on a DC initiator with one target. It is the other half of the differential test in
 * tests/conformance/mlx5, which compares what the device and the kernel get from each.
 *
 *     mlx5_replay DEVICE rc|uc|ud|srq|dc GID_INDEX QUEUE_DEPTH
 *
 * For each command that has driver-private input it prints
 * "command OBJECT METHOD WRITE_COMMAND HEX". It then prints
 * "ready QPN RECEIVER_QPN LKEY RKEY WINDOW_KEY", and reads these, in which LIST is a count and
 * so many pairs of offset and length in its region:
 *
 *     r LIST                                post a receive
 *     s OPCODE FLAGS IMM OFFSET A B LIST    add a request to the batch. OFFSET is remote; A and B are
 *                                           the atomic operands, or a window's length and access
 *     p SENDS RECEIVES                      post the batch, and await so many completions
 *     f ROUNDS                              send and receive that many full batches of one-byte messages
 *     m                                     print "mark"
 */
#include <err.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "dc.h"

/* tests/conformance/mlx5/script_test.go has the same numbers. */
enum {
	MAX_BATCH = 128, MAX_SGE = 6, MAX_INLINE = 400, CQ_SIZE = 255,
	IOVA = 0x7654000, REGION_SIZE = 32768, SOURCE_SIZE = 8192,
	QKEY = 0x1badcafe, FLOW_LABEL = 0xabcde, TRAFFIC_CLASS = 0x68, HOP_LIMIT = 9, SERVICE_LEVEL = 3, RATE = IBV_RATE_40_GBPS,
};

static const uint64_t dc_key = 0x0123456789abcdef;

static _Alignas(4096) uint8_t region[REGION_SIZE];
static struct ibv_mr *mr;
static struct ibv_mw *mw;
static struct ibv_ah *ah;
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_srq *srq;
static struct ibv_qp *qp, *receiver; /* which differ only on DC */

static struct ibv_send_wr batch[MAX_BATCH];
static struct ibv_sge batch_lists[MAX_BATCH][MAX_SGE];
static int batched;
static uint32_t window_key;

/* libibverbs calls this one, not libc's. */
int ioctl(int fd, unsigned long request, ...)
{
	va_list args;

	va_start(args, request);
	struct ib_uverbs_ioctl_hdr *header = va_arg(args, void *);

	va_end(args);
	bool is_core_method = request == RDMA_VERBS_IOCTL && header->object_id < UVERBS_UDATA_DRIVER_DATA_FLAG;

	for (int i = 0; is_core_method && i < header->num_attrs; i++) {
		const struct ib_uverbs_attr *attr = &header->attrs[i];
		bool is_write = header->object_id == UVERBS_OBJECT_DEVICE && header->method_id == UVERBS_METHOD_INVOKE_WRITE;
		const uint8_t *data = attr->len <= sizeof(attr->data) ? (const void *)&attr->data : (const void *)(uintptr_t)attr->data;

		if (attr->attr_id != UVERBS_ATTR_UHW_IN || !attr->len)
			continue;
		printf("command %d %d %u ", header->object_id, header->method_id, is_write ? (unsigned)header->attrs[0].data : 0);
		for (int j = 0; j < attr->len; j++)
			printf("%02x", data[j]);
		putchar('\n');
	}
	return syscall(SYS_ioctl, fd, request, header);
}

static void check(int error, const char *action)
{
	if (error)
		errx(1, "%s: %s", action, strerror(error));
}

static void *created(void *object, const char *action)
{
	if (!object)
		err(1, "%s", action);
	return object;
}

static void activate_unreliable(const struct rc_port *port, struct ibv_ah_attr *path)
{
	bool datagram = qp->qp_type == IBV_QPT_UD;
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = port->number, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = *path, .path_mtu = port->attr.active_mtu, .dest_qp_num = qp->qp_num,
	};

	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)), "INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)), "RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "RTS");
}

static void set_up(const char *device, const char *kind, int gid_index, uint32_t depth)
{
	struct rc_port port;

	check(rc_open(&port, device, 1, gid_index), "open device");
	struct ibv_pd *pd = created(ibv_alloc_pd(port.context), "allocate PD");

	for (int i = 0; i < SOURCE_SIZE; i++)
		region[i] = i % 251 + 1;
	mr = created(ibv_reg_mr_iova(pd, region, sizeof(region), IOVA, RC_ACCESS | IBV_ACCESS_MW_BIND), "register");
	mw = created(ibv_alloc_mw(pd, IBV_MW_TYPE_2), "allocate window");
	window_key = mw->rkey;
	send_cq = created(ibv_create_cq(port.context, CQ_SIZE, NULL, NULL, 0), "create CQ");
	recv_cq = created(ibv_create_cq(port.context, 1, NULL, NULL, 0), "create CQ");
	check(ibv_resize_cq(recv_cq, CQ_SIZE), "resize CQ");
	if (!strcmp(kind, "srq") || !strcmp(kind, "dc"))
		srq = created(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {depth, MAX_SGE, 0}}), "create SRQ");

	struct ibv_qp_init_attr attr = {
		.send_cq = send_cq, .recv_cq = recv_cq, .srq = srq,
		.cap = {depth, srq ? 0 : depth, MAX_SGE, srq ? 0 : MAX_SGE, MAX_INLINE},
		.qp_type = !strcmp(kind, "uc") ? IBV_QPT_UC : !strcmp(kind, "ud") ? IBV_QPT_UD : IBV_QPT_RC,
	};
	struct ibv_ah_attr path = {
		.grh = {port.gid, FLOW_LABEL, port.gid_index, HOP_LIMIT, TRAFFIC_CLASS},
		.sl = SERVICE_LEVEL, .static_rate = RATE, .is_global = 1, .port_num = port.number,
	};

	if (!strcmp(kind, "dc")) {
		receiver = created(dc_target(&port, pd, recv_cq, srq, dc_key), "create target");
		qp = created(dc_initiator(&port, pd, send_cq, attr.cap), "create initiator");
		ah = created(ibv_create_ah(pd, &path), "create AH");
		return;
	}
	receiver = qp = created(ibv_create_qp(pd, &attr), "create QP");
	if (qp->qp_type == IBV_QPT_RC) {
		check(rc_init(&port, qp), "INIT");
		check(rc_connect(&port, qp, 0, rc_endpoint_of(&port, qp, 0)), "connect");
	} else {
		activate_unreliable(&port, &path);
	}
	if (qp->qp_type == IBV_QPT_UD)
		ah = created(ibv_create_ah(pd, &path), "create AH");
}

static uint64_t number(void)
{
	unsigned long long value;

	if (scanf("%llu", &value) != 1)
		errx(2, "the script lacks a number");
	return value;
}

static int read_list(struct ibv_sge *list, uint64_t base)
{
	uint64_t count = number();

	if (count > MAX_SGE)
		errx(2, "a list is too long");
	for (uint64_t i = 0; i < count; i++) {
		list[i].addr = base + number();
		list[i].length = number();
		list[i].lkey = mr->lkey;
	}
	return count;
}

static void post_receive(struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = {.sg_list = list, .num_sge = count}, *bad;

	check(srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad), "post receive");
}

static struct ibv_send_wr *add_send(enum ibv_wr_opcode opcode, unsigned int flags)
{
	if (batched == MAX_BATCH)
		errx(2, "a batch is too long");
	struct ibv_send_wr *wr = &batch[batched];

	*wr = (struct ibv_send_wr){.opcode = opcode, .send_flags = flags, .sg_list = batch_lists[batched]};
	if (batched++)
		wr[-1].next = wr;
	if (qp->qp_type == IBV_QPT_UD) {
		wr->wr.ud.ah = ah;
		wr->wr.ud.remote_qpn = qp->qp_num;
		wr->wr.ud.remote_qkey = QKEY;
	}
	return wr;
}

static void read_send(void)
{
	enum ibv_wr_opcode opcode = number();
	struct ibv_send_wr *wr = add_send(opcode, number());
	uint64_t immediate = number(), remote = IOVA + number(), a = number(), b = number();

	wr->num_sge = read_list(wr->sg_list, wr->send_flags & IBV_SEND_INLINE ? (uintptr_t)region : IOVA);
	wr->imm_data = htobe32(immediate);
	switch (opcode) {
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
	case IBV_WR_RDMA_READ:
		wr->wr.rdma.remote_addr = remote;
		wr->wr.rdma.rkey = mr->rkey;
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wr->wr.atomic.remote_addr = remote;
		wr->wr.atomic.rkey = mr->rkey;
		wr->wr.atomic.compare_add = a;
		wr->wr.atomic.swap = b;
		break;
	case IBV_WR_BIND_MW:
		wr->bind_mw.mw = mw;
		wr->bind_mw.rkey = window_key = ibv_inc_rkey(window_key);
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){mr, remote, a, b};
		break;
	case IBV_WR_LOCAL_INV:
	case IBV_WR_SEND_WITH_INV:
		wr->invalidate_rkey = window_key;
		break;
	default:
		break;
	}
}

static void await(struct ibv_cq *cq, uint64_t count)
{
	for (struct ibv_wc wc; count;) {
		int polled = ibv_poll_cq(cq, 1, &wc);

		if (polled < 0 || (polled && wc.status != IBV_WC_SUCCESS))
			errx(1, "poll: %s", polled < 0 ? "failed" : ibv_wc_status_str(wc.status));
		if (!polled)
			sched_yield();
		count -= polled;
	}
}

static void post_batch(uint64_t sends, uint64_t receives)
{
	struct ibv_send_wr *bad;

	check(receiver != qp ? dc_post(qp, (struct dc_dest){ah, receiver->qp_num, dc_key}, batch) : ibv_post_send(qp, batch, &bad), "post send");
	batched = 0;
	mw->rkey = window_key;
	await(send_cq, sends);
	await(recv_cq, receives);
}

static void fill(uint64_t rounds)
{
	while (rounds--) {
		for (int i = 0; i < MAX_BATCH; i++) {
			struct ibv_send_wr *wr = add_send(IBV_WR_SEND, i == MAX_BATCH - 1 ? IBV_SEND_SIGNALED : 0);

			wr->sg_list[wr->num_sge++] = (struct ibv_sge){IOVA, 1, mr->lkey};
			post_receive(&(struct ibv_sge){IOVA + SOURCE_SIZE, 64, mr->lkey}, 1);
		}
		post_batch(1, MAX_BATCH);
	}
}

int main(int argc, char **argv)
{
	if (argc != 5)
		errx(2, "usage: mlx5_replay DEVICE rc|uc|ud|srq|dc GID_INDEX QUEUE_DEPTH");
	setlinebuf(stdout);
	/* Otherwise libmlx5 copies small payloads itself, and takes the region's addresses for pointers. */
	setenv("MLX5_SCATTER_TO_CQE", "0", 1);
	set_up(argv[1], argv[2], atoi(argv[3]), atoi(argv[4]));
	printf("ready %u %u %u %u %u\n", qp->qp_num, receiver->qp_num, mr->lkey, mr->rkey, mw->rkey);

	for (char verb; scanf(" %c", &verb) == 1;) {
		struct ibv_sge list[MAX_SGE];
		uint64_t sends;

		switch (verb) {
		case 'r': post_receive(list, read_list(list, IOVA)); break;
		case 's': read_send(); break;
		case 'p': sends = number(); post_batch(sends, number()); break;
		case 'f': fill(number()); break;
		case 'm': puts("mark"); break;
		default: errx(2, "the script has the unknown verb '%c'", verb);
		}
	}
	return 0;
}
