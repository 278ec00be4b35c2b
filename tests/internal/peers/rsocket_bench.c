/*
 * rsocket_bench is the peer of tests/bench for streams. One thread serves both
 * ends of an rsocket with default settings, so it never waits for another.
 *
 *   rsocket_bench IPV4-ADDRESS
 *
 * Each line of standard input is "round-trip SIZE BATCH COUNT LATE LAPS" or the same with "one-way".
 * A lap is COUNT transfers of SIZE bytes, and BATCH is 1. If LATE is 1, each leg of a round trip has one
 * receive that finds nothing. The result's tally is the bytes of the transfers. The program exits with
 * a message if their data does not arrive.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdlib.h>
#include <string.h>

#include "laps.h"

static int listener, client, server;
static size_t size, count, late;
static unsigned char *sent, *received, *echoed;

static long checked(long result, const char *action)
{
	if (result < 0)
		err(1, "%s", action);
	return result;
}

static void *accept_client(void *unused)
{
	server = checked(raccept(listener, NULL, NULL), "accept");
	return unused;
}

static int new_socket(void)
{
	int socket = checked(rsocket(AF_INET, SOCK_STREAM, 0), "create an rsocket");

	checked(rsetsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "set TCP_NODELAY");
	return socket;
}

static void connect_ends(struct sockaddr_in address)
{
	socklen_t length = sizeof(address);
	pthread_t acceptor;

	listener = new_socket();
	client = new_socket();
	checked(rbind(listener, (struct sockaddr *)&address, length), "bind");
	checked(rlisten(listener, 1), "listen");
	checked(rgetsockname(listener, (struct sockaddr *)&address, &length), "get the port");
	if (pthread_create(&acceptor, NULL, accept_client, NULL))
		errx(1, "cannot start a thread");
	checked(rconnect(client, (struct sockaddr *)&address, length), "connect");
	pthread_join(acceptor, NULL);
}

static inline size_t moved(ssize_t result, const char *action)
{
	return result < 0 && errno == EAGAIN ? 0 : checked(result, action);
}

static inline void transfer(int from, const unsigned char *source, int to, unsigned char *target)
{
	for (size_t out = 0, in = 0; in < size;) {
		if (out < size)
			out += moved(rsend(from, source + out, size - out, MSG_DONTWAIT), "send");
		in += moved(rrecv(to, target + in, size - in, MSG_DONTWAIT), "receive");
	}
}

static inline void look_in_vain(int socket)
{
	if (late && moved(rrecv(socket, echoed, size, MSG_DONTWAIT), "receive"))
		errx(1, "data came that was not sent");
}

static uint64_t one_way(void)
{
	for (size_t at = 0; at < count * size; at += size)
		transfer(client, sent + at, server, received + at);
	return count * size;
}

static uint64_t round_trips(void)
{
	for (size_t at = 0; at < count * size; at += size) {
		look_in_vain(server);
		transfer(client, sent + at, server, echoed);
		look_in_vain(client);
		transfer(server, echoed, client, received + at);
	}
	return count * size;
}

static void run(uint64_t (*lap)(void), unsigned laps)
{
	if (!(sent = calloc(2 * count + 1, size)))
		err(1, "allocate");
	received = sent + count * size;
	echoed = received + count * size;
	for (size_t i = 0; i < count; i++)
		memset(sent + i * size, 1 + i % 255, size);
	print_laps("rsockets", lap, laps);
	if (memcmp(sent, received, count * size))
		errx(1, "the data did not arrive");
	free(sent);
	end_result();
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	char line[128], kind[16];
	unsigned laps;

	if (argc != 2 || inet_pton(AF_INET, argv[1], &address.sin_addr) != 1)
		errx(2, "usage: rsocket_bench IPV4-ADDRESS <LOADS");
	buffer_output();
	connect_ends(address);
	while (fgets(line, sizeof(line), stdin)) {
		if (sscanf(line, "%15s %zu 1 %zu %zu %u", kind, &size, &count, &late, &laps) != 5 ||
		    (strcmp(kind, "one-way") && strcmp(kind, "round-trip")))
			errx(2, "this line is malformed: %s", line);
		run(strcmp(kind, "one-way") ? round_trips : one_way, laps);
	}
	return 0;
}
