/*
 * verbs_peer is one end of a reliable connection on libibverbs, with one
 * registered buffer. A test drives it through standard input and output.
 *
 * A request is a line: a command, then NAME=VALUE words. Its answer is a line:
 * "ok" and NAME=VALUE words, or "error" and a reason. The program exits at the
 * end of its input. Numbers are decimal (in requests also 0x...), GIDs are
 * written as IPv6 addresses, and an MTU is in bytes. Defaults are in brackets.
 *
 * open [device=the first] [port=1] [gid-index=RoCE v2 over IPv4] [size=1048576] [psn=0xfffff0]
 *	Opens the device, registers size zero bytes for all access, and creates the
 *	queue pair. Answers qpn, psn, lid, gid, mtu, and the buffer's addr, rkey
 *	and size, and inline, the most that can be sent inline.
 * connect qpn= psn= gid= [lid=0] [mtu=4096]
 *	Connects, with the smaller of the two MTUs.
 * fill offset= length= seed= [from=0]
 * verify offset= length= seed= [from=0]
 *	Writes, or compares with, the pattern of a 32-bit seed, starting at the
 *	pattern's byte number from. A difference is an error. Byte i is, in 64 bits:
 *		x = (seed<<32 + i + 1) * 0x9e3779b97f4a7c15
 *		(x ^ x>>32) * 0x9e3779b97f4a7c15 >> 56
 * load offset=
 * store offset= value=
 *	Reads (answering value) or writes a 64-bit word in host order.
 * recv [id=0] [sge=OFFSET:LENGTH,...]
 *	Posts a receive.
 * post op= [id=0] [sge=OFFSET:LENGTH,...] [inline=0] [fence=0] [signaled=1]
 *	Posts a request. Each op needs more words:
 *		send; send-imm imm=
 *		write addr= rkey=; write-imm addr= rkey= imm=; read addr= rkey=
 *		fetch-add addr= rkey= add=; compare-swap addr= rkey= compare= swap=
 * wait [timeout-ms=20000]
 *	Answers the next completion of either queue: id and status (0 is success,
 *	as in enum ibv_wc_status). On success also op (one of the above without
 *	"-imm", recv or recv-write-imm), length, and imm, in host order, if it has one.
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "rc.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

enum { QUEUE_DEPTH = 128, MAX_SGES = 8, MAX_INLINE = 256, MAX_WORDS = 16 };

static struct rc_port port;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static uint32_t psn;

/* The NAME=VALUE words of the current request. */
static struct word {
	char *name, *value;
	bool used;
} words[MAX_WORDS];
static size_t word_count;

static jmp_buf next_request;

/* Answers the current request with an error, and abandons it. */
__attribute__((noreturn, format(printf, 1, 2))) static void refuse(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("error ", stdout);
	vprintf(format, args);
	putchar('\n');
	va_end(args);
	longjmp(next_request, 1);
}

static void check(int err, const char *action)
{
	if (err)
		refuse("%s: %s", action, strerror(err));
}

static void *created(void *object, const char *action)
{
	if (!object)
		refuse("%s: %s", action, strerror(errno));
	return object;
}

static char *optional_text(const char *name)
{
	for (size_t i = 0; i < word_count; i++) {
		if (!strcmp(words[i].name, name)) {
			words[i].used = true;
			return words[i].value;
		}
	}
	return NULL;
}

static char *text(const char *name)
{
	char *value = optional_text(name);

	if (!value)
		refuse("%s= is missing", name);
	return value;
}

static uint64_t parse_number(const char *digits)
{
	char *end;

	errno = 0;
	uint64_t value = strtoull(digits, &end, 0);

	if (errno || end == digits || *end || *digits == '-')
		refuse("\"%s\" is not a number", digits);
	return value;
}

static uint64_t number(const char *name)
{
	return parse_number(text(name));
}

static uint64_t number_or(const char *name, uint64_t fallback)
{
	return optional_text(name) ? number(name) : fallback;
}

/* Called before a command acts: a misspelled option must not weaken a test. */
static void no_more_words(void)
{
	for (size_t i = 0; i < word_count; i++)
		if (!words[i].used)
			refuse("%s= does not belong here", words[i].name);
}

static uint8_t *range(uint64_t offset, uint64_t length)
{
	if (offset > mr->length || length > mr->length - offset)
		refuse("%" PRIu64 " bytes at %" PRIu64 " do not fit the buffer of %zu", length, offset, mr->length);
	return (uint8_t *)mr->addr + offset;
}

static int gather_list(struct ibv_sge sges[MAX_SGES])
{
	char *list = optional_text("sge");
	int count = 0;

	while (list && *list) {
		char *rest = strsep(&list, ",");
		uint64_t offset = parse_number(strsep(&rest, ":"));

		if (!rest || count == MAX_SGES)
			refuse("sge= takes up to %d of OFFSET:LENGTH", MAX_SGES);
		uint64_t length = parse_number(rest);

		sges[count++] = (struct ibv_sge){(uintptr_t)range(offset, length), length, mr->lkey};
	}
	return count;
}

static void do_open(void)
{
	const char *device = optional_text("device");
	int port_number = number_or("port", 1), gid_index = number_or("gid-index", -1);
	size_t size = number_or("size", 1 << 20);

	if (qp)
		refuse("already open");
	psn = number_or("psn", 0xfffff0); /* wraps around early */
	no_more_words();
	check(rc_open(&port, device, port_number, gid_index), "open device");
	struct ibv_pd *pd = created(ibv_alloc_pd(port.context), "allocate PD");

	mr = created(ibv_reg_mr(pd, created(calloc(size, 1), "allocate"), size, RC_ACCESS), "register");
	cq = created(ibv_create_cq(port.context, 2 * QUEUE_DEPTH, NULL, NULL, 0), "create CQ");
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = {QUEUE_DEPTH, QUEUE_DEPTH, MAX_SGES, MAX_SGES, MAX_INLINE},
		.qp_type = IBV_QPT_RC,
	};

	qp = created(ibv_create_qp(pd, &attr), "create QP");
	check(rc_init(&port, qp), "initialize QP");
	char gid[INET6_ADDRSTRLEN];

	printf("ok qpn=%u psn=%u lid=%u gid=%s mtu=%d addr=%" PRIuPTR " rkey=%u size=%zu inline=%u\n", qp->qp_num, psn,
	       port.attr.lid, inet_ntop(AF_INET6, port.gid.raw, gid, sizeof(gid)), 128 << port.attr.active_mtu,
	       (uintptr_t)mr->addr, mr->rkey, size, attr.cap.max_inline_data);
}

static void do_connect(void)
{
	struct rc_endpoint remote = {.qpn = number("qpn"), .psn = number("psn"), .lid = number_or("lid", 0)};
	uint64_t mtu = number_or("mtu", 4096);

	for (remote.mtu = IBV_MTU_256; 128u << remote.mtu != mtu; remote.mtu++)
		if (remote.mtu == IBV_MTU_4096)
			refuse("mtu= is 256, 512, 1024, 2048 or 4096");
	if (inet_pton(AF_INET6, text("gid"), remote.gid.raw) != 1)
		refuse("gid= is written like ::ffff:10.0.0.1 or fe80::1");
	no_more_words();
	check(rc_connect(&port, qp, psn, remote), "connect");
	puts("ok");
}

static uint8_t pattern(uint64_t position)
{
	const uint64_t golden = 0x9e3779b97f4a7c15;
	uint64_t x = (position + 1) * golden;

	return (x ^ x >> 32) * golden >> 56;
}

static void apply_pattern(bool fill)
{
	uint64_t offset = number("offset"), length = number("length");
	uint64_t first = (number("seed") << 32) + number_or("from", 0);
	uint8_t *bytes = range(offset, length);

	no_more_words();
	for (uint64_t i = 0; i < length; i++) {
		uint8_t want = pattern(first + i);

		if (fill)
			bytes[i] = want;
		else if (bytes[i] != want)
			refuse("the byte at %" PRIu64 " is %u, not %u", offset + i, bytes[i], want);
	}
	puts("ok");
}

static void do_fill(void)
{
	apply_pattern(true);
}

static void do_verify(void)
{
	apply_pattern(false);
}

static void do_load(void)
{
	uint64_t value;

	memcpy(&value, range(number("offset"), sizeof(value)), sizeof(value));
	no_more_words();
	printf("ok value=%" PRIu64 "\n", value);
}

static void do_store(void)
{
	uint64_t value = number("value");
	uint8_t *bytes = range(number("offset"), sizeof(value));

	no_more_words();
	memcpy(bytes, &value, sizeof(value));
	puts("ok");
}

static void do_recv(void)
{
	struct ibv_sge sges[MAX_SGES];
	struct ibv_recv_wr *bad, wr = {.wr_id = number_or("id", 0), .sg_list = sges, .num_sge = gather_list(sges)};

	no_more_words();
	check(ibv_post_recv(qp, &wr, &bad), "post receive");
	puts("ok");
}

static enum ibv_wr_opcode request_opcode(const char *name)
{
	static const char *const names[] = {
		[IBV_WR_SEND] = "send",
		[IBV_WR_SEND_WITH_IMM] = "send-imm",
		[IBV_WR_RDMA_WRITE] = "write",
		[IBV_WR_RDMA_WRITE_WITH_IMM] = "write-imm",
		[IBV_WR_RDMA_READ] = "read",
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = "fetch-add",
		[IBV_WR_ATOMIC_CMP_AND_SWP] = "compare-swap",
	};

	for (size_t i = 0; i < COUNT(names); i++)
		if (!strcmp(name, names[i]))
			return i;
	refuse("no op \"%s\"", name);
}

static void do_post(void)
{
	struct ibv_sge sges[MAX_SGES];
	struct ibv_send_wr *bad, wr = {
		.wr_id = number_or("id", 0),
		.sg_list = sges,
		.num_sge = gather_list(sges),
		.opcode = request_opcode(text("op")),
		.send_flags = (number_or("inline", 0) ? IBV_SEND_INLINE : 0) |
			      (number_or("fence", 0) ? IBV_SEND_FENCE : 0) |
			      (number_or("signaled", 1) ? IBV_SEND_SIGNALED : 0),
	};

	if (wr.opcode == IBV_WR_SEND_WITH_IMM || wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		wr.imm_data = htonl(number("imm"));
	if (wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		bool swaps = wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;

		wr.wr.atomic.remote_addr = number("addr");
		wr.wr.atomic.rkey = number("rkey");
		wr.wr.atomic.compare_add = number(swaps ? "compare" : "add");
		wr.wr.atomic.swap = swaps ? number("swap") : 0;
	} else if (wr.opcode != IBV_WR_SEND && wr.opcode != IBV_WR_SEND_WITH_IMM) {
		wr.wr.rdma.remote_addr = number("addr");
		wr.wr.rdma.rkey = number("rkey");
	}
	no_more_words();
	check(ibv_post_send(qp, &wr, &bad), "post");
	puts("ok");
}

static const char *completion_name(enum ibv_wc_opcode opcode)
{
	switch (opcode) {
	case IBV_WC_SEND: return "send";
	case IBV_WC_RDMA_WRITE: return "write";
	case IBV_WC_RDMA_READ: return "read";
	case IBV_WC_FETCH_ADD: return "fetch-add";
	case IBV_WC_COMP_SWAP: return "compare-swap";
	case IBV_WC_RECV: return "recv";
	case IBV_WC_RECV_RDMA_WITH_IMM: return "recv-write-imm";
	default: return "unknown";
	}
}

static uint64_t milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void do_wait(void)
{
	uint64_t start = milliseconds(), timeout = number_or("timeout-ms", 20000);
	struct ibv_wc wc;
	int count;

	no_more_words();
	while (!(count = ibv_poll_cq(cq, 1, &wc))) {
		if (milliseconds() - start >= timeout)
			refuse("no completion in %" PRIu64 " ms", timeout);
		usleep(200); /* the other end may need this CPU */
	}
	if (count < 0)
		refuse("poll failed");
	printf("ok id=%" PRIu64 " status=%d", wc.wr_id, wc.status);
	if (wc.status == IBV_WC_SUCCESS) {
		printf(" op=%s length=%u", completion_name(wc.opcode), wc.byte_len);
		if (wc.opcode & IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM)
			printf(" imm=%u", ntohl(wc.imm_data));
	}
	putchar('\n');
}

static void serve(char *line)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} commands[] = {
		{"open", do_open}, {"connect", do_connect}, {"fill", do_fill},
		{"verify", do_verify}, {"load", do_load}, {"store", do_store},
		{"recv", do_recv}, {"post", do_post}, {"wait", do_wait},
	};
	const char *blanks = " \t\r\n", *command = strtok(line, blanks);

	if (!command)
		return;
	word_count = 0;
	for (char *value; (value = strtok(NULL, blanks));) {
		char *name = strsep(&value, "=");

		if (!value || word_count == MAX_WORDS)
			refuse("a command takes up to %d of NAME=VALUE", MAX_WORDS);
		words[word_count++] = (struct word){name, value, false};
	}
	for (size_t i = 0; i < COUNT(commands); i++) {
		if (strcmp(command, commands[i].name))
			continue;
		if (!qp && commands[i].run != do_open)
			refuse("open comes first");
		commands[i].run();
		return;
	}
	refuse("no command \"%s\"", command);
}

int main(void)
{
	static char *line;
	static size_t capacity;

	setlinebuf(stdout);
	setjmp(next_request);
	while (getline(&line, &capacity, stdin) > 0)
		serve(line);
	return 0;
}
