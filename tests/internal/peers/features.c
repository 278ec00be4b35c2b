/*
 * features uses, through libibverbs, the parts of a device that no stock program checks.
 *
 *	features NAME	one of the table at the end
 *
 * It uses the first device. It prints "ok" and exits with 0 if all was as verbs promises.
 */
#define _GNU_SOURCE
#include <poll.h>
#include <sys/mman.h>
#include <time.h>

#include "loopback.h"

enum { SIZE = 8192, HALF = SIZE / 2, GRH = 40, QKEY = 0x11, ACCESS = RC_ACCESS | IBV_ACCESS_MW_BIND };

static unsigned char memory[SIZE];
static struct ibv_mr *mr;

static struct ibv_sge piece(size_t offset, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)memory + offset, length, mr->lkey};
}

/* Writes the buffer's first 8 bytes. */
static enum ibv_wc_status write_to(const void *address, uint32_t rkey)
{
	return outcome(IBV_WR_RDMA_WRITE, piece(0, 8), (uintptr_t)address, rkey);
}

static void post_empty_write(uint64_t id)
{
	post(a, (struct ibv_send_wr){.wr_id = id, .opcode = IBV_WR_RDMA_WRITE});
}

static struct ibv_async_event await_event(enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		NEED(!ibv_get_async_event(port.context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	return event;
}

static enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;

	NEED(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

static void resize(void)
{
	static const int sizes[] = {100, 7, 31, 7, 1000, 15};

	for (uint64_t round = 0, posted = 0, polled = 0; round < 3 * COUNT(sizes); round++) {
		for (int i = 0; i < 5; i++)
			post_empty_write(posted++);
		NEED(!ibv_resize_cq(sends, sizes[round % COUNT(sizes)]));
		post_empty_write(posted++);
		while (polled < posted) {
			struct ibv_wc wc = next(sends);

			NEED(wc.status == IBV_WC_SUCCESS && wc.wr_id == polled++);
		}
	}
}

static void overrun(void)
{
	NEED((sends = ibv_create_cq(port.context, 1, NULL, NULL, 0)));
	new_pair(NULL, RNR_FOR_EVER);
	for (int i = 0; i < 4; i++)
		post_empty_write(i);
	NEED(await_event(IBV_EVENT_CQ_ERR).element.cq == sends);
	NEED(await_event(IBV_EVENT_QP_FATAL).element.qp == a);
}

static void srq_events(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}});
	struct ibv_srq_attr attr = {.srq_limit = 3};
	struct ibv_sge target = piece(HALF, 8);

	NEED(srq);
	new_pair(srq, RNR_FOR_EVER);
	for (int i = 0; i < 4; i++)
		post_receive(b, i, &target, 1);
	NEED(!ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
	NEED(!outcome(IBV_WR_SEND, piece(0, 8), 0, 0) && !ibv_query_srq(srq, &attr) && attr.srq_limit == 3);
	NEED(!outcome(IBV_WR_SEND, piece(0, 8), 0, 0) && !ibv_query_srq(srq, &attr) && attr.srq_limit == 0);
	NEED(await_event(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
	NEED(write_to(memory + SIZE, mr->rkey) == IBV_WC_REM_ACCESS_ERR);
	NEED(await_event(IBV_EVENT_QP_ACCESS_ERR).element.qp == b);
	await_event(IBV_EVENT_QP_LAST_WQE_REACHED);
}

/* Binds a window to 64 bytes at HALF through b, and returns its new key. */
static uint32_t bind_window(struct ibv_mw *mw)
{
	uint32_t rkey = ibv_inc_rkey(mw->rkey);

	post(b, (struct ibv_send_wr){.opcode = IBV_WR_BIND_MW,
				     .bind_mw = {mw, rkey, {mr, (uintptr_t)memory + HALF, 64, IBV_ACCESS_REMOTE_WRITE}}});
	NEED(next(sends).status == IBV_WC_SUCCESS);
	return mw->rkey = rkey;
}

static void windows(void)
{
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);

	NEED(mw);
	uint32_t rkey = bind_window(mw);

	NEED(!write_to(memory + HALF + 56, rkey) && !memcmp(memory, memory + HALF + 56, 8));
	post(b, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey});
	NEED(next(sends).status == IBV_WC_SUCCESS && write_to(memory + HALF, rkey) == IBV_WC_REM_ACCESS_ERR);

	new_pair(NULL, RNR_FOR_EVER);
	rkey = bind_window(mw);
	post_receive(b, 0, NULL, 0);
	post(a, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = rkey});
	struct ibv_wc wc = next(receives);

	NEED(!next(sends).status && !wc.status && wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == rkey);
	NEED(write_to(memory + HALF, rkey) == IBV_WC_REM_ACCESS_ERR);

	new_pair(NULL, RNR_FOR_EVER);
	NEED(write_to(memory + HALF + 57, bind_window(mw)) == IBV_WC_REM_ACCESS_ERR);
}

static void reregister(void)
{
	static unsigned char other[SIZE];
	struct ibv_mr *far = ibv_reg_mr(pd, memory + HALF, HALF, IBV_ACCESS_LOCAL_WRITE);

	NEED(far && !ibv_rereg_mr(far, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, RC_ACCESS));
	NEED(!write_to(memory + HALF, far->rkey) && !memcmp(memory, memory + HALF, 8));
	NEED(!ibv_rereg_mr(far, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, other, SIZE, 0));
	NEED(!write_to(other + SIZE - 8, far->rkey) && !memcmp(memory, other + SIZE - 8, 8));
	NEED(!ibv_rereg_mr(far, IBV_REREG_MR_CHANGE_PD, ibv_alloc_pd(port.context), NULL, 0, 0));
	NEED(write_to(other, far->rkey) == IBV_WC_REM_ACCESS_ERR);
}

/* A guest has less than 4 GiB, so the region maps one file again and again, and another at its end. */
static void huge(void)
{
	const size_t step = 32 << 20, size = (4ul << 30) + step;
	unsigned char *area = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int file = memfd_create("huge", 0);

	NEED(area != MAP_FAILED && !ftruncate(file, 2 * step));
	for (size_t at = 0; at < size; at += step)
		NEED(mmap(area + at, step, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, at >> 32 ? step : 0) != MAP_FAILED);
	struct ibv_mr *far = ibv_reg_mr(pd, area, size, RC_ACCESS);

	NEED(far && !write_to(area + size - 8, far->rkey));
	NEED(!memcmp(memory, area + size - 8, 8) && area[step - 1] == 0);
}

static struct ibv_qp *datagram_qp(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_UD, NULL);
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};

	NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

static enum ibv_wc_status send_datagram(struct ibv_qp *from, union ibv_gid gid, uint32_t qpn, struct ibv_sge data)
{
	struct ibv_ah_attr path = path_to(gid);
	struct ibv_ah *ah = ibv_create_ah(pd, &path);

	NEED(ah);
	post(from, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .sg_list = &data, .num_sge = 1, .wr.ud = {ah, qpn, QKEY}});
	return next(sends).status;
}

/* Checks that qp has received, into the given offset, the buffer's first 100 bytes. */
static void expect_datagram(struct ibv_qp *qp, size_t offset)
{
	struct ibv_wc wc = next(receives);

	NEED(!wc.status && wc.qp_num == qp->qp_num && wc.byte_len == GRH + 100 && wc.wc_flags & IBV_WC_GRH);
	NEED(!memcmp(memory, memory + offset + GRH, 100));
}

static void multicast(void)
{
	union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};
	struct ibv_qp *first = datagram_qp(), *second = datagram_qp();
	struct ibv_sge targets[] = {piece(1000, 200), piece(2000, 200), piece(3000, 200)};
	struct ibv_wc wc;

	post_receive(first, 0, &targets[0], 1);
	post_receive(first, 0, &targets[0], 1);
	post_receive(second, 0, &targets[1], 1);
	post_receive(second, 0, &targets[2], 1);
	NEED(!ibv_attach_mcast(first, &group, 0) && !ibv_attach_mcast(second, &group, 0));
	NEED(!send_datagram(first, group, 0xffffff, piece(0, 100)));
	expect_datagram(first, 1000);
	expect_datagram(second, 2000);
	NEED(!ibv_detach_mcast(first, &group, 0) && !send_datagram(first, group, 0xffffff, piece(0, 100)));
	expect_datagram(second, 3000);
	NEED(ibv_poll_cq(receives, 1, &wc) == 0);
}

static void send_error(void)
{
	struct ibv_qp *first = datagram_qp(), *second = datagram_qp();
	struct ibv_sge target = piece(HALF, 200);

	post_receive(first, 0, &target, 1);
	post_receive(second, 0, &target, 1);
	NEED(send_datagram(first, port.gid, second->qp_num, piece(SIZE, 100)) == IBV_WC_LOC_PROT_ERR);
	NEED(send_datagram(first, port.gid, second->qp_num, piece(0, 100)) == IBV_WC_WR_FLUSH_ERR);
	NEED(state_of(first) == IBV_QPS_SQE && !send_datagram(second, port.gid, first->qp_num, piece(0, 100)));
	expect_datagram(first, HALF);
	NEED(!ibv_modify_qp(first, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE));
	NEED(!send_datagram(first, port.gid, second->qp_num, piece(0, 100)));
	expect_datagram(second, HALF);
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};

	NEED(!ibv_query_rt_values_ex(port.context, &values));
	return values.raw_clock.tv_nsec;
}

static void timestamps(void)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = 15, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(port.context, &attr);

	NEED(cq);
	sends = ibv_cq_ex_to_cq(cq);
	new_pair(NULL, RNR_FOR_EVER);
	uint64_t before = device_clock();

	post_empty_write(0);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		;
	NEED(before < ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) < device_clock());
	NEED(labs((long)(ibv_wc_read_completion_wallclock_ns(cq) / 1000000000) - time(NULL)) < 30);
}

static void many(void)
{
	for (int i = 0; i < 4096; i++) {
		struct ibv_qp_init_attr attr = {
			.send_cq = sends, .recv_cq = receives, .qp_type = IBV_QPT_RC, .cap = {1, 0, 1, 0, 0}};

		NEED((a = ibv_create_qp(pd, &attr)));
		if (i % 256 == 255) {
			join(a, a->qp_num, RNR_FOR_EVER);
			NEED(!write_to(memory + HALF, mr->rkey));
		}
	}
}

static void port_down(void)
{
	NEED(!system("ip link set eth0 down"));
	await_event(IBV_EVENT_PORT_ERR);
	NEED(write_to(memory + HALF, mr->rkey) == IBV_WC_RETRY_EXC_ERR);
	NEED(!ibv_destroy_qp(a) && !ibv_destroy_qp(b)); /* they hold their GID's place in the table */
	a = b = NULL;
	NEED(!system("mlx5-up"));
	await_event(IBV_EVENT_PORT_ACTIVE);
	open_device();
	NEED((mr = ibv_reg_mr(pd, memory, SIZE, ACCESS)));
	new_pair(NULL, RNR_FOR_EVER);
	NEED(!write_to(memory + HALF, mr->rkey));
}

/* Prints a's number. Then, for each line of input, writes and prints the status and vendor error. */
static void steered(void)
{
	printf("%u\n", a->qp_num);
	while (!fflush(stdout) && getchar() == '\n') {
		post_empty_write(0);
		struct ibv_wc wc = next(sends);

		printf("%d %u\n", wc.status, wc.status ? wc.vendor_err : 0);
	}
}

/* Prints a's number, and waits for the device to die. */
static void fatal(void)
{
	printf("%u\n", a->qp_num);
	fflush(stdout);
	await_event(IBV_EVENT_DEVICE_FATAL);
}

/* Prints a's number, and keeps the queue busy until the device is taken away. */
static void unplugged(void)
{
	struct pollfd events = {.fd = port.context->async_fd, .events = POLLIN};
	struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *bad;
	struct ibv_wc wc;

	printf("%u\n", a->qp_num);
	fflush(stdout);
	while (poll(&events, 1, 0) == 0) {
		ibv_post_send(a, &wr, &bad); /* the queue may be full */
		ibv_poll_cq(sends, 1, &wc);
	}
	while (!ibv_post_send(a, &wr, &bad))
		;
	await_event(IBV_EVENT_DEVICE_FATAL);
}

static const struct {
	const char *name;
	void (*run)(void);
} features[] = {
	{"resize", resize}, {"overrun", overrun}, {"srq-events", srq_events}, {"windows", windows},
	{"reregister", reregister}, {"huge", huge}, {"multicast", multicast}, {"send-error", send_error},
	{"timestamps", timestamps}, {"many", many}, {"port-down", port_down}, {"steered", steered}, {"fatal", fatal},
	{"unplugged", unplugged},
};

int main(int argc, char **argv)
{
	for (size_t i = 0; argc == 2 && i < COUNT(features); i++) {
		if (strcmp(argv[1], features[i].name))
			continue;
		for (int j = 0; j < 256; j++)
			memory[j] = j + 1;
		open_device();
		NEED((mr = ibv_reg_mr(pd, memory, SIZE, ACCESS)));
		new_pair(NULL, RNR_FOR_EVER);
		features[i].run();
		puts("ok");
		return 0;
	}
	fputs("usage: features NAME, where NAME is one of:", stderr);
	for (size_t i = 0; i < COUNT(features); i++)
		fprintf(stderr, " %s", features[i].name);
	fputs("\n", stderr);
	return 2;
}
