// The C side of the comparison: one queue pair of libibverbs, and the loop that is timed.

#include <infiniband/verbs.h>
#include <stdbool.h>

enum { MAX_BATCH = 16, MAX_SGE = 4 };

enum op { OP_WRITE, OP_READ, OP_FETCH_ADD, OP_SEND, OP_RECV };

// A plan is the Go side's workload, and the calls to do it with.
struct plan {
	enum op op;
	int sges; // 0 for inline data
	int batch;
	int completions; // so many requests at the end of a batch are signalled
	uint32_t depth, max_sge, max_inline, length, remote_key;
	uint64_t remote_address, addend;
	bool builder;   // ibv_wr_*, not ibv_post_send
	bool iterator;  // ibv_start_poll, not ibv_poll_cq
	bool lock_free;
};

struct peer {
	struct plan plan;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq_ex *cq;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex;
	char *buffer;
	struct ibv_sge sges[MAX_BATCH][MAX_SGE];
	struct ibv_send_wr sends[MAX_BATCH];
	struct ibv_recv_wr recvs[MAX_BATCH];
	struct ibv_wc completions[MAX_BATCH];
};

extern uint64_t shim_doorbells;

// peer_open returns the name of the call that failed, or NULL. peer_close is due either way.
const char *peer_open(struct peer *peer, struct ibv_device *device);
void peer_close(struct peer *peer);

// peer_post posts one batch, and returns 0 or an errno. A handle is the address of a peer.
int peer_post(uintptr_t handle);
// peer_poll polls one batch. It returns the sum of the IDs and received lengths, or 0 on failure.
uint64_t peer_poll(uintptr_t handle);
// peer_lap does both so many times, and returns the sum of those sums.
uint64_t peer_lap(struct peer *peer, int batches);
