/*
 * ucx_bench is the peer of tests/bench for the symmetric heap. It puts and gets
 * between two thread-safe workers of UCX, on that library's own mlx5 data path.
 *
 *   ucx_bench DEVICE
 *
 * Each line of standard input is "put SIZE BATCH COUNT LATE LAPS" or the same with "get". A lap is COUNT
 * transfers of SIZE bytes. Each get is waited for, and each BATCH of puts is flushed. If LATE is 1, each
 * of those waits has one poll that finds nothing. The result's tally is the bytes of the transfers. The
 * program exits with a message if their data does not arrive.
 */
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <ucs/type/status.h>

#include "laps.h"
#include "rc.h"

enum { MOST_BYTES = 1 << 20 }; /* in a lap */

static ucp_worker_h origin, target;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static unsigned char *local, *remote;
static size_t size, batch, count, late;
static const ucp_request_param_t no_options;

static inline void check(ucs_status_t status, const char *action)
{
	if (status != UCS_OK)
		errx(1, "%s: %s", action, ucs_status_string(status));
}

/* Only the set-up needs the target's help. */
static inline void await(ucs_status_ptr_t request, bool with_target, const char *action)
{
	ucs_status_t status;

	if (!UCS_PTR_IS_PTR(request)) {
		check(UCS_PTR_STATUS(request), action);
		return;
	}
	do {
		ucp_worker_progress(origin);
		if (with_target)
			ucp_worker_progress(target);
		status = ucp_request_check_status(request);
	} while (status == UCS_INPROGRESS);
	ucp_request_free(request);
	check(status, action);
}

/* A setting that the environment already has stays. */
static void choose_device(const char *name)
{
	struct rc_port port;
	char text[64];

	if (rc_open(&port, name, 1, -1))
		errx(1, "cannot open %s", name);
	ibv_close_device(port.context);
	snprintf(text, sizeof(text), "%d", port.gid_index);
	setenv("UCX_IB_GID_INDEX", text, 0);
	snprintf(text, sizeof(text), "%s:1", name);
	setenv("UCX_NET_DEVICES", text, 0);
	setenv("UCX_TLS", "rc_x", 0);
	setenv("UCX_IB_MLX5_DEVX", "n", 0); /* the ConnectX model has none */
	/* UCX leaves old bytes in reserved fields once its ring wraps, which the model refuses. This ring outlasts a run. */
	setenv("UCX_RC_MLX5_TX_QUEUE_LEN", "1024", 0);
}

static void connect_workers(void)
{
	ucp_worker_params_t thread_safe = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI};
	ucp_mem_map_params_t region = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .length = 2 * MOST_BYTES};
	ucp_context_h context;
	ucp_address_t *address;
	ucp_mem_h memory;
	void *packed_key;
	size_t length;

	check(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA}, NULL, &context), "initialize");
	check(ucp_worker_create(context, &thread_safe, &origin), "create a worker");
	check(ucp_worker_create(context, &thread_safe, &target), "create a worker");
	if (!(region.address = local = valloc(region.length)))
		err(1, "allocate");
	remote = local + MOST_BYTES;
	check(ucp_mem_map(context, &region, &memory), "register");
	check(ucp_rkey_pack(context, memory, &packed_key, &length), "pack the key");
	check(ucp_worker_get_address(target, &address, &length), "get the address");
	check(ucp_ep_create(origin, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, &endpoint), "connect");
	check(ucp_ep_rkey_unpack(endpoint, packed_key, &key), "unpack the key");
	await(ucp_put_nbx(endpoint, local, 1, (uintptr_t)remote, key, &no_options), true, "connect");
	await(ucp_ep_flush_nbx(endpoint, &no_options), true, "connect");
}

static uint64_t put_lap(void)
{
	for (size_t at = 0; at < count * size;) {
		if (late)
			ucp_worker_progress(origin);
		for (size_t i = 0; i < batch; i++, at += size) {
			ucs_status_ptr_t request = ucp_put_nbx(endpoint, local + at, size, (uintptr_t)remote + at, key, &no_options);

			if (UCS_PTR_IS_PTR(request))
				ucp_request_free(request); /* the flush waits for it */
			else
				check(UCS_PTR_STATUS(request), "put");
		}
		await(ucp_ep_flush_nbx(endpoint, &no_options), false, "flush");
	}
	return count * size;
}

static uint64_t get_lap(void)
{
	for (size_t at = 0; at < count * size; at += size) {
		if (late)
			ucp_worker_progress(origin);
		await(ucp_get_nbx(endpoint, local + at, size, (uintptr_t)remote + at, key, &no_options), false, "get");
	}
	return count * size;
}

static void run(bool get, unsigned laps)
{
	memset(get ? local : remote, 0, count * size);
	for (size_t i = 0; i < count; i++)
		memset((get ? remote : local) + i * size, 1 + i % 255, size);
	print_laps("UCX", get ? get_lap : put_lap, laps);
	if (memcmp(local, remote, count * size))
		errx(1, "the data did not arrive");
	end_result();
}

int main(int argc, char **argv)
{
	char line[128], kind[4];
	unsigned laps;

	if (argc != 2)
		errx(2, "usage: ucx_bench DEVICE <LOADS");
	buffer_output();
	choose_device(argv[1]);
	connect_workers();
	while (fgets(line, sizeof(line), stdin)) {
		if (sscanf(line, "%3s %zu %zu %zu %zu %u", kind, &size, &batch, &count, &late, &laps) != 6 ||
		    (strcmp(kind, "put") && strcmp(kind, "get")) || !batch || !count || count % batch || size > MOST_BYTES / count)
			errx(2, "this line is malformed or past a limit: %s", line);
		run(!strcmp(kind, "get"), laps);
	}
	return 0;
}
