// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
// labroce is the RDMA driver of labcard. Like a real one, it adds its adapter a little after it has loaded, and takes UDP
// port 4791 for it. The adapter is Linux's soft RoCE, shown to the kernel as one that has only RoCE v1. So the kernel's
// GID table, connection manager and umad work as for v1, although the packets are still those of RoCEv2.
#include <linux/auxiliary_bus.h>
#include <linux/sched/task_stack.h>
#include <rdma/ib_cache.h>
#include <rdma/rdma_netlink.h>

#include "rxe.h"

enum { START_MS = 1000 };

static bool off;
module_param(off, bool, 0444);
MODULE_PARM_DESC(off, "add no adapter, as for a card with RoCE switched off");

// The driver's life.

static struct net_device *card;

static bool started;

int __real_rxe_net_init(void);
void __real_rxe_net_exit(void);

int __wrap_rxe_net_init(void) { return 0; }

void __wrap_rxe_net_exit(void)
{
	if (started)
		__real_rxe_net_exit();
}

static void start(struct work_struct *work)
{
	started = !__real_rxe_net_init();
	if (started)
		rxe_net_add("labroce0", card);
}
static DECLARE_DELAYED_WORK(starting, start);

static int probe(struct auxiliary_device *function, const struct auxiliary_device_id *id)
{
	card = function->dev.platform_data;
	if (!off)
		schedule_delayed_work(&starting, msecs_to_jiffies(START_MS));
	return 0;
}

static const struct auxiliary_device_id functions[] = { { .name = "labcard.rdma" }, {} };
MODULE_DEVICE_TABLE(auxiliary, functions);

static struct auxiliary_driver driver = { .probe = probe, .id_table = functions };

void __wrap_rdma_link_register(struct rdma_link_ops *ops) { WARN_ON(auxiliary_driver_register(&driver)); }

void __wrap_rdma_link_unregister(struct rdma_link_ops *ops)
{
	auxiliary_driver_unregister(&driver);
	cancel_delayed_work_sync(&starting);
}

// The port, as the kernel sees it.

static int (*rxe_port_immutable)(struct ib_device *, u32, struct ib_port_immutable *);

static int port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *fixed)
{
	int err = rxe_port_immutable(dev, port, fixed);

	fixed->core_cap_flags = RDMA_CORE_PORT_IBA_ROCE;
	return err;
}

int __real_ib_register_device(struct ib_device *dev, const char *name, struct device *dma);

int __wrap_ib_register_device(struct ib_device *dev, const char *name, struct device *dma)
{
	rxe_port_immutable = dev->ops.get_port_immutable;
	dev->ops.get_port_immutable = port_immutable;
	return __real_ib_register_device(dev, name, dma);
}

// Addresses.

int __wrap_rxe_av_chk_attr(struct rxe_qp *qp, struct rdma_ah_attr *attr) { return 0; }
int __wrap_rxe_ah_chk_attr(struct rxe_ah *ah, struct rdma_ah_attr *attr) { return 0; }

void __real_rxe_init_av(struct rdma_ah_attr *attr, struct rxe_av *av);

void __wrap_rxe_init_av(struct rdma_ah_attr *attr, struct rxe_av *av)
{
	__real_rxe_init_av(attr, av);
	av->network_type = av->dgid_addr._sockaddr_in.sin_family == AF_INET ? RXE_NETWORK_TYPE_IPV4 : RXE_NETWORK_TYPE_IPV6;
	av->grh.hop_limit = av->grh.hop_limit ?: 1;
}

const struct ib_gid_attr *__real_rdma_find_gid_by_port(struct ib_device *dev, const union ib_gid *gid,
						       enum ib_gid_type type, u32 port, struct net_device *ndev);

const struct ib_gid_attr *__wrap_rdma_find_gid_by_port(struct ib_device *dev, const union ib_gid *gid,
						       enum ib_gid_type type, u32 port, struct net_device *ndev)
{
	return __real_rdma_find_gid_by_port(dev, gid, IB_GID_TYPE_ROCE, port, ndev);
}

// Datagrams. RoCE v1 puts a GRH in front of each, where rxe puts zeros and the IPv4 header.

int __real_copy_data(struct rxe_pd *pd, int access, struct rxe_dma_info *dma, void *from, u32 length,
		     enum rxe_mr_copy_dir dir);

int __wrap_copy_data(struct rxe_pd *pd, int access, struct rxe_dma_info *dma, void *from, u32 length,
		     enum rxe_mr_copy_dir dir)
{
	struct ib_grh grh = { .version_tclass_flow = cpu_to_be32(6 << 28), .hop_limit = 1 };
	union rdma_network_hdr *header = from;

	if (dir == RXE_TO_MR_OBJ && length == sizeof(*header) && object_is_on_stack(from)) { // no packet's data is there
		ipv6_addr_set_v4mapped(header->roce4grh.saddr, (struct in6_addr *)&grh.sgid);
		ipv6_addr_set_v4mapped(header->roce4grh.daddr, (struct in6_addr *)&grh.dgid);
		from = &grh;
	}
	return __real_copy_data(pd, access, dma, from, length, dir);
}

int __real_rxe_cq_post(struct rxe_cq *cq, struct rxe_cqe *cqe, int solicited);

int __wrap_rxe_cq_post(struct rxe_cq *cq, struct rxe_cqe *cqe, int solicited)
{
	if (!cq->is_user)
		cqe->ibwc.network_hdr_type = RDMA_NETWORK_ROCE_V1;
	return __real_rxe_cq_post(cq, cqe, solicited);
}

// Checksums. In a boot image nothing would load the crypto module, so rxe has to fall back to the kernel's own CRC.

int __wrap_rxe_icrc_init(struct rxe_dev *rxe) { return 0; }
int __wrap_crypto_shash_update(struct shash_desc *desc, const u8 *data, unsigned int len) { return -ENOENT; }
