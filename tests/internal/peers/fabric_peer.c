/*
 * fabric_peer is a message endpoint of libfabric's verbs provider.
 *
 *	fabric_peer send HOST PORT COUNT
 *	fabric_peer receive HOST PORT COUNT
 *
 * The sender connects and sends COUNT messages, each gathered from two parts. The
 * receiver prints "listening PORT", accepts one connection, and answers each
 * message with a copy. Both check every byte, and print "peer DATA" with what the
 * other gave to fi_connect or fi_accept. Their own data is "libfabric".
 *
 * Message i has (i * i * 211) % 65537 bytes, and its byte j is i + j + j / 251.
 */
#include <err.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

enum { MAX_MESSAGE = 65536, PATIENCE_MS = 60000 };

static const char own_data[] = "libfabric";

static struct fid_fabric *fabric;
static struct fid_eq *events;
static struct fid_ep *endpoint;
static struct fid_cq *sent, *received;
static void *descriptor;
static struct {
	unsigned char in[MAX_MESSAGE], out[MAX_MESSAGE];
} memory;

#define MUST(call) must(#call, call)

static ssize_t must(const char *call, ssize_t result)
{
	if (result < 0)
		errx(1, "%s: %s", call, fi_strerror(-result));
	return result;
}

/* Returns the request's info, if the event is one. */
static struct fi_info *await_event(uint32_t want, bool has_data)
{
	union {
		struct fi_eq_cm_entry entry;
		char room[sizeof(struct fi_eq_cm_entry) + 256];
	} event;
	uint32_t kind;
	ssize_t size = MUST(fi_eq_sread(events, &kind, &event, sizeof(event), PATIENCE_MS, 0));

	if (kind != want)
		errx(1, "got event %u in place of %u", kind, want);
	if (has_data)
		printf("peer %.*s\n", (int)(size - sizeof(event.entry)), (char *)event.entry.data);
	return event.entry.info;
}

static size_t await_completion(struct fid_cq *cq)
{
	struct fi_cq_msg_entry entry;

	MUST(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE_MS));
	return entry.len;
}

static void post_receive(void)
{
	MUST(fi_recv(endpoint, memory.in, MAX_MESSAGE, descriptor, 0, NULL));
}

static void open_endpoint(struct fi_info *info)
{
	struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC };
	struct fid_domain *domain;
	struct fid_mr *region;

	MUST(fi_domain(fabric, info, &domain, NULL));
	MUST(fi_mr_reg(domain, &memory, sizeof(memory), FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));
	descriptor = fi_mr_desc(region);
	MUST(fi_cq_open(domain, &attr, &sent, NULL));
	MUST(fi_cq_open(domain, &attr, &received, NULL));
	MUST(fi_endpoint(domain, info, &endpoint, NULL));
	MUST(fi_ep_bind(endpoint, &events->fid, 0));
	MUST(fi_ep_bind(endpoint, &sent->fid, FI_TRANSMIT));
	MUST(fi_ep_bind(endpoint, &received->fid, FI_RECV));
	MUST(fi_enable(endpoint));
	post_receive();
}

static void accept_one(struct fi_info *info)
{
	struct fid_pep *listener;
	struct sockaddr_in6 address; /* the port is where IPv4 has it */
	size_t size = sizeof(address);

	MUST(fi_passive_ep(fabric, info, &listener, NULL));
	MUST(fi_pep_bind(listener, &events->fid, 0));
	MUST(fi_listen(listener));
	MUST(fi_getname(&listener->fid, &address, &size));
	printf("listening %d\n", ntohs(address.sin6_port));
	open_endpoint(await_event(FI_CONNREQ, true));
	MUST(fi_accept(endpoint, own_data, strlen(own_data)));
	await_event(FI_CONNECTED, false);
}

static size_t compose(size_t i)
{
	size_t size = i * i * 211 % (MAX_MESSAGE + 1);

	for (size_t j = 0; j < size; j++)
		memory.out[j] = i + j + j / 251;
	return size;
}

static void send_message(size_t size)
{
	struct iovec parts[] = { { memory.out, size / 3 }, { memory.out + size / 3, size - size / 3 } };
	void *descriptors[] = { descriptor, descriptor };

	/* Two parts even if empty: given none, libfabric writes past an array on its stack. */
	MUST(fi_sendv(endpoint, parts, descriptors, 2, 0, NULL));
	await_completion(sent);
}

static void expect_message(size_t i, size_t size)
{
	size_t got = await_completion(received);

	if (got != size || memcmp(memory.in, memory.out, size))
		errx(1, "message %zu is wrong: it has %zu bytes, and should have %zu", i, got, size);
	post_receive();
}

int main(int argc, char **argv)
{
	struct fi_eq_attr attr = { .wait_obj = FI_WAIT_UNSPEC };
	struct fi_info *hints = fi_allocinfo(), *info;

	if (argc != 5 || (strcmp(argv[1], "send") && strcmp(argv[1], "receive")))
		errx(2, "usage: fabric_peer send|receive HOST PORT COUNT");
	bool sends = !strcmp(argv[1], "send");

	setlinebuf(stdout);
	hints->caps = FI_MSG;
	hints->ep_attr->type = FI_EP_MSG;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
	hints->fabric_attr->prov_name = strdup("verbs");
	MUST(fi_getinfo(FI_VERSION(1, 17), argv[2], argv[3], sends ? 0 : FI_SOURCE, hints, &info));
	MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
	MUST(fi_eq_open(fabric, &attr, &events, NULL));
	if (sends) {
		open_endpoint(info);
		MUST(fi_connect(endpoint, info->dest_addr, own_data, strlen(own_data)));
		await_event(FI_CONNECTED, true);
	} else {
		accept_one(info);
	}

	for (size_t i = 0, count = atoi(argv[4]); i < count; i++) {
		size_t size = compose(i);

		if (sends)
			send_message(size);
		expect_message(i, size);
		if (!sends)
			send_message(size);
	}
	/* The receiver ends the connection, once it knows that its last answer has arrived. */
	if (sends)
		await_event(FI_SHUTDOWN, false);
	else
		MUST(fi_shutdown(endpoint, 0));
	return 0;
}
