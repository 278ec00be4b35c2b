/*
 * s3rdma_peer is either end of S3 over RDMA, on libmlx5 and with the least of HTTP. It has no fallback to bodies.
 *
 *     s3rdma_peer put|get PORT PATH SIZE   moves an object at 127.0.0.1, whose byte i is i % 251, and checks a GET's
 *     s3rdma_peer serve                    prints its port, and keeps one object for every path
 *     s3rdma_peer bench                    reads "get SIZE BATCH COUNT LATE LAPS" lines, and times the writes of COUNT GETs in each lap
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <sched.h>
#include <strings.h>
#include <sys/socket.h>

#include "dc.h"
#include "laps.h"
#include "loopback.h"

/* These are as in package s3rdma. */
enum { PIECE = 256 << 10, BATCH = 16 };
static const uint64_t dc_key = 0xffeeddcc;

struct remote {
	struct ibv_ah *ah;
	uint64_t address;
	uint32_t size, key, target;
};

static struct ibv_cq_ex *completions;
static struct ibv_qp_ex *initiator;
static struct mlx5dv_qp_ex *initiator_dv;

static struct ibv_mr *allocate(size_t size, bool patterned)
{
	unsigned char *memory = valloc(size);
	struct ibv_mr *mr;

	NEED(memory && (mr = ibv_reg_mr(pd, memory, size, RC_ACCESS)));
	memset(memory, 0, size < 251 ? size : 251);
	for (size_t i = 0; patterned && i < size && i < 251; i++)
		memory[i] = i;
	for (size_t done = 251; done < size; done *= 2)
		memcpy(memory + done, memory, done < size - done ? done : size - done);
	return mr;
}

static void release(struct ibv_mr *mr)
{
	void *memory = mr->addr;

	NEED(!ibv_dereg_mr(mr));
	free(memory);
}

static struct ibv_qp *start_target(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});
	struct ibv_qp *target;

	NEED(srq && (target = dc_target(&port, pd, receives, srq, dc_key)));
	return target;
}

static void start_initiator(void)
{
	struct ibv_qp *qp;

	NEED((completions = ibv_create_cq_ex(port.context, &(struct ibv_cq_init_attr_ex){.cqe = 2 * BATCH})));
	NEED((qp = dc_initiator(&port, pd, ibv_cq_ex_to_cq(completions), (struct ibv_qp_cap){.max_send_wr = 2 * BATCH, .max_send_sge = 1})));
	initiator = ibv_qp_to_qp_ex(qp);
	initiator_dv = mlx5dv_qp_ex_from_ibv_qp_ex(initiator);
}

static struct ibv_ah *route_to(union ibv_gid gid, uint16_t lid)
{
	struct ibv_ah_attr path = dc_path(&port, gid, lid);
	struct ibv_ah *ah;

	NEED((ah = ibv_create_ah(pd, &path)));
	return ah;
}

static inline void await_batch(void)
{
	static struct ibv_poll_cq_attr no_options;
	int error;

	while ((error = ibv_start_poll(completions, &no_options)) == ENOENT)
		sched_yield();
	NEED(!error && completions->status == IBV_WC_SUCCESS);
	ibv_end_poll(completions);
}

/* Moves all of local, with two batches in flight. */
static inline __attribute__((always_inline)) void move(bool write, const struct ibv_mr *local, struct remote to)
{
	uint64_t from = (uintptr_t)local->addr, left = local->length;
	uint32_t key = local->lkey;
	int batches = 0;

	for (; left; batches++) {
		if (batches >= 2)
			await_batch();
		ibv_wr_start(initiator);
		for (int i = 1; i <= BATCH && left; i++) {
			uint32_t size = left < PIECE ? left : PIECE;

			left -= size;
			initiator->wr_flags = i == BATCH || !left ? IBV_SEND_SIGNALED : 0;
			if (write)
				ibv_wr_rdma_write(initiator, to.key, to.address);
			else
				ibv_wr_rdma_read(initiator, to.key, to.address);
			mlx5dv_wr_set_dc_addr(initiator_dv, to.ah, to.target, dc_key);
			ibv_wr_set_sge(initiator, key, from, size);
			from += size;
			to.address += size;
		}
		NEED(!ibv_wr_complete(initiator));
	}
	for (int i = 0; i < batches && i < 2; i++)
		await_batch();
}

/* Reads the head of a message, and copies the values of the named headers. */
static void read_head(FILE *in, char first[256], const char *const names[], char values[][256], int count)
{
	char line[256];

	NEED(fgets(first, 256, in));
	while (fgets(line, sizeof(line), in) && line[0] != '\r')
		for (int i = 0; i < count; i++)
			if (!strncasecmp(line, names[i], strlen(names[i])))
				NEED(sscanf(line + strlen(names[i]), ": %255s", values[i]) == 1);
}

static struct sockaddr_in loopback(int number)
{
	return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(number), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void client(bool put, int number, const char *path, uint32_t size)
{
	struct ibv_mr *buffer = allocate(size, put);
	struct sockaddr_in address = loopback(number);
	char gid[33], status[256], values[2][256] = {0};
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	for (int i = 0; i < 16; i++)
		sprintf(gid + 2 * i, "%02x", port.gid.raw[i]);
	NEED(!connect(fd, (struct sockaddr *)&address, sizeof(address)));
	dprintf(fd, "%s %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\nx-amz-rdma-token: %016" PRIxPTR ":%08x:%08x:%04x:%06x:1:%s\r\n\r\n",
		put ? "PUT" : "GET", path, (uintptr_t)buffer->addr, size, buffer->rkey, port.attr.lid, start_target()->qp_num, gid);
	read_head(fdopen(fd, "r"), status, (const char *[]){"x-amz-rdma-reply", "x-amz-rdma-bytes-transferred"}, values, 2);
	NEED(strstr(status, " 200 ") && !strcmp(values[0], "200") && strtoul(values[1], NULL, 10) == size);
	NEED(!memcmp(buffer->addr, allocate(size, true)->addr, size));
}

static struct remote parse_token(const char *token)
{
	struct remote r;
	union ibv_gid gid;
	unsigned lid;
	char digits[33];

	NEED(strlen(token) == 81);
	NEED(sscanf(token, "%16" SCNx64 ":%8x:%8x:%4x:%6x:1:%32[0-9a-f]", &r.address, &r.size, &r.key, &lid, &r.target, digits) == 6);
	for (int i = 0; i < 16; i++)
		NEED(sscanf(digits + 2 * i, "%2hhx", &gid.raw[i]) == 1);
	r.ah = route_to(gid, lid);
	return r;
}

static void serve(void)
{
	struct sockaddr_in address = loopback(0);
	socklen_t length = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	struct ibv_mr *object = NULL;

	start_initiator();
	NEED(!bind(listener, (struct sockaddr *)&address, length) && !listen(listener, 1) && !getsockname(listener, (struct sockaddr *)&address, &length));
	printf("port %d\n", ntohs(address.sin_port));
	fflush(stdout);
	for (int fd; (fd = accept(listener, NULL, NULL)) >= 0;) {
		char request[256], token[1][256] = {0};
		FILE *in = fdopen(fd, "r");

		read_head(in, request, (const char *[]){"x-amz-rdma-token"}, token, 1);
		if (object && !strncmp(request, "HEAD ", 5)) {
			dprintf(fd, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %zu\r\n\r\n", object->length);
			NEED(!fclose(in));
			continue;
		}
		struct remote buffer = parse_token(token[0]);
		bool put = !strncmp(request, "PUT ", 4);

		if (put && object)
			release(object);
		if (put)
			object = allocate(buffer.size, false);
		NEED(object && object->length <= buffer.size);
		move(!put, object, buffer);
		dprintf(fd, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\nx-amz-rdma-reply: 200\r\n"
			    "x-amz-rdma-bytes-transferred: %zu\r\n\r\n", object->length);
		NEED(!fclose(in) && !ibv_destroy_ah(buffer.ah));
	}
}

static struct {
	struct ibv_mr *object;
	struct remote buffer;
	unsigned count;
} load;

static uint64_t lap(void)
{
	for (unsigned i = 0; i < load.count; i++)
		move(true, load.object, load.buffer);
	return load.count * load.object->length;
}

static void bench(void)
{
	uint32_t target = start_target()->qp_num;
	struct ibv_ah *ah = route_to(port.gid, port.attr.lid);

	buffer_output();
	start_initiator();
	for (unsigned size, laps; scanf(" get %u 1 %u 0 %u", &size, &load.count, &laps) == 3;) {
		struct ibv_mr *buffer = allocate(size, false);

		load.object = allocate(size, true);
		load.buffer = (struct remote){ah, (uintptr_t)buffer->addr, size, buffer->rkey, target};
		print_laps("wr, start_poll", lap, laps);
		NEED(!memcmp(buffer->addr, load.object->addr, size));
		release(buffer);
		release(load.object);
		end_result();
	}
}

int main(int argc, char **argv)
{
	open_device();
	if (argc == 2 && !strcmp(argv[1], "serve"))
		serve();
	else if (argc == 2 && !strcmp(argv[1], "bench"))
		bench();
	else if (argc == 5 && (!strcmp(argv[1], "put") || !strcmp(argv[1], "get")))
		client(!strcmp(argv[1], "put"), atoi(argv[2]), argv[3], strtoul(argv[4], NULL, 10));
	else
		errx(2, "usage: s3rdma_peer put|get PORT PATH SIZE, s3rdma_peer serve, or s3rdma_peer bench");
	return 0;
}
