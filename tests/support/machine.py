from partition.host import Host


def host_of(sim):
    return Host(driver_root=str(sim.root), sys_root=f"{sim.root}/sys", proc_root=f"{sim.root}/proc")


def layout(sim, index=0):
    """Whether MIG is on, and the instances as sorted (profile, start) pairs."""
    card = sim.report()["cards"][index]
    return card["migEnabled"], sorted((i["profile"], i["start"]) for i in card["instances"])


def placement(card, profile, start):
    return next(p for p in card.partitions if (p.profile, p.start) == (profile, start))
