/* What the peers share: opening a port and connecting a reliable queue pair. */
#ifndef RC_H
#define RC_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdint.h>
#include <string.h>

enum {
	RC_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
		    IBV_ACCESS_REMOTE_ATOMIC,
	RC_READ_DEPTH = 16,
};

struct rc_port {
	struct ibv_context *context;
	int number;
	int gid_index;
	union ibv_gid gid;
	struct ibv_port_attr attr;
};

struct rc_endpoint {
	uint32_t qpn, psn;
	uint16_t lid;
	union ibv_gid gid;
	enum ibv_mtu mtu;
};

/* The index of the first RoCE v2 GID that holds an IPv4 address, or else 0. */
static inline int rc_default_gid(const struct rc_port *port)
{
	static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

	for (int i = 0; i < port->attr.gid_tbl_len; i++) {
		struct ibv_gid_entry entry;

		if (!ibv_query_gid_ex(port->context, port->number, i, &entry, 0) &&
		    entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
		    !memcmp(entry.gid.raw, ipv4_prefix, sizeof(ipv4_prefix)))
			return i;
	}
	return 0;
}

/*
 * Opens the named device, or the first if name is NULL. A negative gid_index
 * stands for rc_default_gid. Returns 0 or an errno.
 */
static inline int rc_open(struct rc_port *port, const char *name, int number, int gid_index)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (!devices)
		return errno;
	struct ibv_device **device = devices;

	while (*device && name && strcmp(name, ibv_get_device_name(*device)))
		device++;
	port->context = *device ? ibv_open_device(*device) : NULL;
	int err = *device ? errno : ENODEV;

	ibv_free_device_list(devices);
	if (!port->context)
		return err;
	port->number = number;
	if ((err = ibv_query_port(port->context, number, &port->attr)))
		return err;
	port->gid_index = gid_index < 0 ? rc_default_gid(port) : gid_index;
	return ibv_query_gid(port->context, number, port->gid_index, &port->gid) ? EINVAL : 0;
}

static inline struct rc_endpoint rc_endpoint_of(const struct rc_port *port, const struct ibv_qp *qp, uint32_t psn)
{
	return (struct rc_endpoint){qp->qp_num, psn, port->attr.lid, port->gid, port->attr.active_mtu};
}

/* Takes a new queue pair to INIT, where it accepts receives. Returns 0 or an errno. */
static inline int rc_init(const struct rc_port *port, struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = port->number, .qp_access_flags = RC_ACCESS};

	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

/* Takes a queue pair from INIT to RTS, sending from psn on. Returns 0 or an errno. */
static inline int rc_connect(const struct rc_port *port, struct ibv_qp *qp, uint32_t psn, struct rc_endpoint remote)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = remote.mtu < port->attr.active_mtu ? remote.mtu : port->attr.active_mtu,
		.dest_qp_num = remote.qpn,
		.rq_psn = remote.psn,
		.max_dest_rd_atomic = RC_READ_DEPTH,
		.min_rnr_timer = 12, /* 0.64 ms */
		.ah_attr = {
			.dlid = remote.lid,
			.port_num = port->number,
			.is_global = port->attr.link_layer == IBV_LINK_LAYER_ETHERNET,
			.grh = {.dgid = remote.gid, .sgid_index = port->gid_index, .hop_limit = 64},
		},
		.sq_psn = psn,
		.timeout = 18,	/* 1.1 s: an emulated guest can be slow to answer */
		.retry_cnt = 6, /* rxe takes 7 as "for ever" */
		.rnr_retry = 7,
		.max_rd_atomic = RC_READ_DEPTH,
	};
	int err = ibv_modify_qp(qp, &attr,
				IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

	if (err)
		return err;
	attr.qp_state = IBV_QPS_RTS;
	return ibv_modify_qp(qp, &attr,
			     IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_MAX_QP_RD_ATOMIC);
}

#endif
