/*
 * rdmapp_peer is either end of the helloworld exchange of the C++ library rdmapp,
 * on libibverbs. It checks every value, prints "ok" and exits.
 *
 *	rdmapp_peer DEVICE        serve one client on a loopback port, which it prints
 *	rdmapp_peer DEVICE PORT   be a client of that loopback port
 *
 * It has the habits of rdmapp that a peer must cope with: GID 0, immediates in
 * host order, and a receive posted only when it is awaited. As a client it also
 * sends user data, which a server must echo.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rc.h"

enum { FIRST_PSN = 1, TEXT_SIZE = 6, LIMIT_SECONDS = 60 };

struct __attribute__((packed)) record {
	uint16_t lid;
	uint32_t qpn, psn, user_data_length;
	uint8_t gid[16];
};

struct __attribute__((packed)) region {
	uint64_t addr, length;
	uint32_t rkey;
};

static struct {
	uint64_t counter;
	char text[TEXT_SIZE];
	struct region region;
} memory;

static struct rc_port port;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;

static void require(bool holds, const char *what)
{
	if (!holds)
		errx(1, "failed: %s", what);
}

static void create_queue_pair(const char *device)
{
	require(!rc_open(&port, device, 1, 0), "open the device");
	struct ibv_pd *pd = ibv_alloc_pd(port.context);

	cq = ibv_create_cq(port.context, 8, NULL, NULL, 0);
	require(pd && cq, "create a PD and a CQ");
	mr = ibv_reg_mr(pd, &memory, sizeof(memory), RC_ACCESS);
	qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = {.max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1},
	});
	require(mr && qp && !rc_init(&port, qp), "create a region and a queue pair");
}

static void send_record(int stream, const char *user_data)
{
	size_t length = strlen(user_data);
	struct record record = {htobe16(port.attr.lid), htobe32(qp->qp_num), htobe32(FIRST_PSN), htobe32(length), {0}};

	memcpy(record.gid, port.gid.raw, sizeof(record.gid));
	require(write(stream, &record, sizeof(record)) == sizeof(record), "send the record");
	require(!length || write(stream, user_data, length) == (ssize_t)length, "send the user data");
}

static void connect_to_record(int stream, const char *user_data)
{
	struct record record;
	char got[16];
	size_t length = strlen(user_data);

	require(recv(stream, &record, sizeof(record), MSG_WAITALL) == sizeof(record), "read the record");
	require(be32toh(record.user_data_length) == length, "the length of the user data");
	require(!length || (recv(stream, got, length, MSG_WAITALL) == (ssize_t)length && !memcmp(got, user_data, length)),
		"the user data is echoed");
	struct rc_endpoint remote = {be32toh(record.qpn), be32toh(record.psn), be16toh(record.lid), .mtu = IBV_MTU_4096};

	memcpy(remote.gid.raw, record.gid, sizeof(record.gid));
	require(!rc_connect(&port, qp, FIRST_PSN, remote), "connect the queue pair");
}

static struct ibv_wc complete(void)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(1000);
	require(count == 1, "poll");
	require(wc.status == IBV_WC_SUCCESS, ibv_wc_status_str(wc.status));
	return wc;
}

static void post(struct ibv_send_wr request, void *local, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)local, length, mr->lkey};
	struct ibv_send_wr *bad;

	request.sg_list = &sge;
	request.num_sge = 1;
	require(!ibv_post_send(qp, &request, &bad), "post a request");
	complete();
}

static struct ibv_wc receive(void *local, uint32_t length, enum ibv_wc_opcode opcode)
{
	struct ibv_sge sge = {(uintptr_t)local, length, mr->lkey};
	struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1}, *bad;

	usleep(10000); /* so that the sender finds no receive at first */
	require(!ibv_post_recv(qp, &request, &bad), "post a receive");
	struct ibv_wc wc = complete();

	require(wc.opcode == opcode && wc.byte_len == length, "the kind and length of a message");
	return wc;
}

static void send_text(const char *text)
{
	memcpy(memory.text, text, TEXT_SIZE);
	post((struct ibv_send_wr){.opcode = IBV_WR_SEND}, memory.text, TEXT_SIZE);
}

static void require_text(const char *text)
{
	require(!memcmp(memory.text, text, TEXT_SIZE), text);
}

static void lend(void *start, uint64_t length)
{
	memory.region = (struct region){htobe64((uintptr_t)start), htobe64(length), htobe32(mr->rkey)};
	post((struct ibv_send_wr){.opcode = IBV_WR_SEND}, &memory.region, sizeof(memory.region));
}

static struct region borrow(uint64_t length)
{
	receive(&memory.region, sizeof(memory.region), IBV_WC_RECV);
	require(be64toh(memory.region.length) == length, "the length of a region");
	return (struct region){be64toh(memory.region.addr), length, be32toh(memory.region.rkey)};
}

static void await_write(void)
{
	require(receive(memory.text, TEXT_SIZE, IBV_WC_RECV_RDMA_WITH_IMM).imm_data == 1, "immediate 1 in host order");
	require_text("world");
}

static void serve(void)
{
	send_text("hello");
	receive(memory.text, TEXT_SIZE, IBV_WC_RECV);
	require_text("world");

	memcpy(memory.text, "hello", TEXT_SIZE);
	lend(memory.text, TEXT_SIZE);
	await_write();

	memory.counter = 42;
	lend(&memory.counter, sizeof(memory.counter));
	await_write();
	await_write();
	require(memory.counter == 4422, "the counter ends at 4422");
}

static void call(void)
{
	receive(memory.text, TEXT_SIZE, IBV_WC_RECV);
	require_text("hello");
	send_text("world");

	struct region text = borrow(TEXT_SIZE);
	struct ibv_send_wr notify = {.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = 1, .wr.rdma = {text.addr, text.rkey}};

	post((struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ, .wr.rdma = {text.addr, text.rkey}}, memory.text, TEXT_SIZE);
	require_text("hello");
	memcpy(memory.text, "world", TEXT_SIZE);
	post(notify, memory.text, TEXT_SIZE);

	struct region counter = borrow(sizeof(memory.counter));
	struct ibv_send_wr add = {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = {counter.addr, 1, 0, counter.rkey}};
	struct ibv_send_wr swap = {.opcode = IBV_WR_ATOMIC_CMP_AND_SWP, .wr.atomic = {counter.addr, 43, 4422, counter.rkey}};

	post(add, &memory.counter, sizeof(memory.counter));
	require(memory.counter == 42, "fetch-add returns 42");
	post(notify, memory.text, TEXT_SIZE);
	post(swap, &memory.counter, sizeof(memory.counter));
	require(memory.counter == 43, "compare-swap returns 43");
	post(notify, memory.text, TEXT_SIZE);
}

int main(int argc, char **argv)
{
	if (argc != 2 && argc != 3)
		errx(2, "usage: rdmapp_peer DEVICE [PORT]");
	alarm(LIMIT_SECONDS);
	create_queue_pair(argv[1]);
	struct sockaddr_in addr = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t size = sizeof(addr);
	int stream = socket(AF_INET, SOCK_STREAM, 0);

	if (argc == 3) {
		addr.sin_port = htons(atoi(argv[2]));
		require(!connect(stream, (struct sockaddr *)&addr, size), "connect over TCP");
		send_record(stream, "echo me");
		connect_to_record(stream, "echo me");
		close(stream);
		call();
	} else {
		require(!bind(stream, (struct sockaddr *)&addr, size) && !listen(stream, 1) &&
			!getsockname(stream, (struct sockaddr *)&addr, &size), "listen");
		printf("listening on 127.0.0.1:%d\n", ntohs(addr.sin_port));
		fflush(stdout);
		stream = accept(stream, NULL, NULL);
		connect_to_record(stream, "");
		send_record(stream, "");
		close(stream);
		serve();
	}
	puts("ok");
	return 0;
}
