// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
// labcard gives eth0 an RDMA function, as the Ethernet driver of a real card does: the auxiliary device labcard.rdma.0.
#include <linux/auxiliary_bus.h>
#include <linux/module.h>
#include <linux/netdevice.h>

static void release(struct device *dev) {}

static struct auxiliary_device function = { .name = "rdma", .dev.release = release };

static int __init add_function(void)
{
	struct net_device *ndev = dev_get_by_name(&init_net, "eth0");

	if (!ndev)
		return -ENODEV;
	function.dev.parent = ndev->dev.parent;
	function.dev.platform_data = ndev;
	return auxiliary_device_init(&function) ?: auxiliary_device_add(&function);
}
module_init(add_function);

// A boot loads it for the card, after virtio_net.
MODULE_ALIAS("virtio:d00000001v*");
MODULE_DESCRIPTION("The RDMA function of the lab's network card");
MODULE_LICENSE("Dual BSD/GPL");
