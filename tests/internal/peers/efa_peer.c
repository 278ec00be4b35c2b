/*
 * efa_peer is one SRD or UD queue pair on libefa. tests/conformance/efa drives it
 * through standard input, and shares its registered memory through a file.
 *
 *	efa_peer DEVICE SRD|UD DEPTH FILE ADDRESS
 *
 * It registers the file at the ADDRESS that requests use, and prints "GID QPN LKEY RKEY WRITES".
 * The last is 1 if both the device and this libefa can write. Then it obeys these lines,
 * in which a LIST is a count and that many pairs of an offset and a length:
 *
 *	peer GID QPN RKEY                      aims all requests, and prints the number of the address handle
 *	receive ID LIST                        adds a receive to the batch
 *	request ID OP IMM INLINE OFFSET LIST   adds a request; OP is an enum ibv_wr_opcode, and OFFSET is the peer's
 *	post                                   posts the batch's receives and then its requests, and prints "posted"
 *	wait COUNT                             prints so many completions, as "ID STATUS LENGTH HAS_IMM IMM SOURCE_QPN"
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_BATCH = 64, SEND_SGES = 2, RECV_SGES = 2, MAX_INLINE = 32, QKEY = 0x11111111 };

/* Debian 12's header lacks this bit of efadv_device_attr.device_caps, and its libefa never sets it. */
enum { CAPS_RDMA_WRITE = 1 << 3 };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static uint64_t address;
static struct {
	struct ibv_ah *ah;
	uint32_t qpn, rkey;
} peer;

static struct ibv_recv_wr receives[MAX_BATCH];
static struct ibv_sge receive_lists[MAX_BATCH][RECV_SGES];
static struct request {
	uint64_t id, op, immediate, is_inline, remote_offset;
	struct ibv_sge list[SEND_SGES];
	int count;
} requests[MAX_BATCH];
static int receive_count, request_count;

static void check(int code, const char *action)
{
	if (code)
		errx(1, "%s: %s", action, strerror(code));
}

static void *created(void *object, const char *action)
{
	if (!object || object == MAP_FAILED)
		err(1, "%s", action);
	return object;
}

static uint64_t number(void)
{
	uint64_t value;

	if (scanf("%" SCNu64, &value) != 1)
		errx(1, "a number is missing");
	return value;
}

static int read_list(struct ibv_sge *list, uint64_t most)
{
	uint64_t count = number();

	if (count > most)
		errx(1, "a list has %" PRIu64 " elements", count);
	for (uint64_t i = 0; i < count; i++) {
		list[i].addr = address + number();
		list[i].length = number();
		list[i].lkey = mr->lkey;
	}
	return count;
}

static struct ibv_context *open_device(const char *name)
{
	for (struct ibv_device **d = created(ibv_get_device_list(NULL), "list devices"); *d; d++)
		if (!strcmp(ibv_get_device_name(*d), name))
			return created(ibv_open_device(*d), "open the device");
	errx(1, "no device %s", name);
}

static void register_file(const char *path, uint32_t caps)
{
	int fd = open(path, O_RDWR);
	size_t size = lseek(fd, 0, SEEK_END);
	void *memory = created(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), path);
	int access = IBV_ACCESS_LOCAL_WRITE | (caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ ? IBV_ACCESS_REMOTE_READ : 0);

	/* The kernel knows whether the device serves writes, even if libefa does not. */
	mr = ibv_reg_mr_iova2(pd, memory, size, address, access | IBV_ACCESS_REMOTE_WRITE);
	if (!mr)
		mr = created(ibv_reg_mr_iova2(pd, memory, size, address, access), "register");
}

static void create_qp(bool reliable, uint32_t depth, uint32_t caps)
{
	struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = {depth, depth, SEND_SGES, RECV_SGES, MAX_INLINE},
		.qp_type = reliable ? IBV_QPT_DRIVER : IBV_QPT_UD,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};

	if (reliable && caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ)
		init.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
	if (reliable && caps & CAPS_RDMA_WRITE)
		init.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	qp = created(reliable ? efadv_create_qp_ex(pd->context, &init, &srd, sizeof(srd)) : ibv_create_qp_ex(pd->context, &init), "create QP");

	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};

	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), "INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "RTS");
}

static void aim(void)
{
	struct ibv_ah_attr attr = {.is_global = 1, .port_num = 1};
	struct efadv_ah_attr handle;
	char gid[64];

	if (scanf("%63s", gid) != 1 || inet_pton(AF_INET6, gid, attr.grh.dgid.raw) != 1)
		errx(1, "a GID is missing");
	peer.qpn = number();
	peer.rkey = number();
	peer.ah = created(ibv_create_ah(pd, &attr), "create AH");
	check(efadv_query_ah(peer.ah, &handle, sizeof(handle)), "query AH");
	printf("%u\n", handle.ahn);
}

static void add_receive(void)
{
	struct ibv_recv_wr *r = &receives[receive_count];

	*r = (struct ibv_recv_wr){.wr_id = number(), .sg_list = receive_lists[receive_count]};
	r->num_sge = read_list(r->sg_list, RECV_SGES);
	if (receive_count++)
		r[-1].next = r;
}

static void add_request(void)
{
	struct request *r = &requests[request_count++];

	r->id = number();
	r->op = number();
	r->immediate = number();
	r->is_inline = number();
	r->remote_offset = number();
	r->count = read_list(r->list, SEND_SGES);
}

static void build(struct ibv_qp_ex *ex, struct request *r)
{
	ex->wr_id = r->id;
	switch (r->op) {
	case IBV_WR_SEND: ibv_wr_send(ex); break;
	case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(ex, htonl(r->immediate)); break;
	case IBV_WR_RDMA_READ: ibv_wr_rdma_read(ex, peer.rkey, address + r->remote_offset); break;
	case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(ex, peer.rkey, address + r->remote_offset); break;
	case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(ex, peer.rkey, address + r->remote_offset, htonl(r->immediate)); break;
	default: errx(1, "no operation %" PRIu64, r->op);
	}
	if (r->is_inline)
		ibv_wr_set_inline_data(ex, (char *)mr->addr + (r->list[0].addr - address), r->list[0].length);
	else
		ibv_wr_set_sge_list(ex, r->count, r->list);
	ibv_wr_set_ud_addr(ex, peer.ah, peer.qpn, QKEY);
}

static void post(void)
{
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);
	struct ibv_recv_wr *bad;

	if (receive_count)
		check(ibv_post_recv(qp, receives, &bad), "post receives");
	ibv_wr_start(ex);
	for (int i = 0; i < request_count; i++)
		build(ex, &requests[i]);
	check(ibv_wr_complete(ex), "post requests");
	receive_count = request_count = 0;
	puts("posted");
}

static void await(void)
{
	for (uint64_t left = number(); left > 0; left--) {
		struct ibv_wc wc = {0};
		int polled;

		while (!(polled = ibv_poll_cq(cq, 1, &wc)))
			usleep(200);
		if (polled < 0)
			errx(1, "poll failed");
		printf("%" PRIu64 " %d %u %d %u %u\n", wc.wr_id, wc.status, wc.byte_len, !!(wc.wc_flags & IBV_WC_WITH_IMM), ntohl(wc.imm_data), wc.src_qp);
	}
}

int main(int argc, char **argv)
{
	if (argc != 6)
		errx(2, "usage: efa_peer DEVICE SRD|UD DEPTH FILE ADDRESS");
	struct ibv_context *context = open_device(argv[1]);
	struct efadv_device_attr device;
	uint32_t depth = atoi(argv[3]);
	union ibv_gid gid;
	char word[INET6_ADDRSTRLEN];

	address = strtoull(argv[5], NULL, 0);
	check(efadv_query_device(context, &device, sizeof(device)), "query the device");
	check(ibv_query_gid(context, 1, 0, &gid) ? errno : 0, "query the GID");
	pd = created(ibv_alloc_pd(context), "allocate PD");
	cq = created(ibv_create_cq(context, 2 * depth, NULL, NULL, 0), "create CQ");
	register_file(argv[4], device.device_caps);
	create_qp(!strcmp(argv[2], "SRD"), depth, device.device_caps);
	printf("%s %u %u %u %d\n", inet_ntop(AF_INET6, gid.raw, word, sizeof(word)), qp->qp_num, mr->lkey, mr->rkey, !!(device.device_caps & CAPS_RDMA_WRITE));

	while (!fflush(stdout) && scanf("%15s", word) == 1) {
		if (!strcmp(word, "peer"))
			aim();
		else if (!strcmp(word, "receive") && receive_count < MAX_BATCH)
			add_receive();
		else if (!strcmp(word, "request") && request_count < MAX_BATCH)
			add_request();
		else if (!strcmp(word, "post"))
			post();
		else if (!strcmp(word, "wait"))
			await();
		else
			errx(1, "no command \"%s\", or the batch is full", word);
	}
	return 0;
}
