/* The files in which the kernel module shows one card. */
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "files.h"
#include "mig.h"

#define CAPABILITIES "%s/proc/driver/nvidia/capabilities/gpu%u"

uint32_t cap_minor(uint32_t card_minor, uint32_t gi, uint32_t ci) {
    return 3 + 135 * card_minor + 9 * gi + (ci == NO_ID ? 0 : 1 + ci);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)type, (void)walk;
    remove(path);
    return 0;
}

static void remove_tree(const char *path) { nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

static void publish_access(const char *directory, bool exists, uint32_t minor) {
    const char *path = PATH("%s/access", directory);
    if (!exists)
        remove_tree(directory);
    else if (access(path, F_OK))
        replace_file(path, "DeviceFileMinor: %u\nDeviceFileMode: 292\nDeviceFileModify: 1\n", minor);
}

static void publish_instances(const char *root, const struct card *card) {
    for (uint32_t id = 0; id < GI_IDS; id++) {
        const struct instance *gi = mig_instance_by_id(card, id);
        const char *directory = PATH(CAPABILITIES "/mig/gi%u", root, card->minor, id);
        publish_access(directory, gi, cap_minor(card->minor, id, NO_ID));
        for (uint32_t ci = 0; gi && ci < MAX_COMPUTES; ci++)
            publish_access(PATH("%s/ci%u", directory, ci), gi->computes[ci].serial,
                           cap_minor(card->minor, id, ci));
    }
}

/* Removes what is left under the minor that the card had before a reset. Tells whether there was any. */
static bool leave_spare_minor(const char *root, const struct card *card) {
    if (card->spare_minor == card->minor) return false;
    const char *old_node = PATH("%s/dev/nvidia%u", root, card->spare_minor);
    struct stat node;
    if (stat(old_node, &node) == 0) {
        make_node(PATH("%s/dev/nvidia%u", root, card->minor), major(node.st_rdev), card->minor, 0666);
        unlink(old_node);
    }
    return access(PATH(CAPABILITIES, root, card->spare_minor), F_OK) == 0;
}

/* Here and not with the other processes, because nvidia-smi makes it let go and a reset moves the node. */
static void publish_persistenced(const char *root, const struct card *card) {
    const char *link = PATH("%s/proc/%u/fd/%u", root, PERSISTENCED_PID, 4 + card->slot);
    const char *node = PATH("../../../dev/nvidia%u", card->minor);
    bool holds = card->persistenced == PERSISTENCED_HOLDS;
    char present[32] = "";
    if (holds && readlink(link, present, sizeof present - 1) > 0 && strcmp(present, node) == 0) return;
    unlink(link);
    if (holds && symlink(node, link) == 0 && access(link, F_OK)) unlink(link); /* no nodes without root */
}

static void publish_bound(const char *root, const struct card *card) {
    const char *information = PATH("%s/proc/driver/nvidia/gpus/%s/information", root, card->pci);
    if (leave_spare_minor(root, card) || access(information, F_OK)) {
        replace_file(information,
                     "Model: \t\t %s\nIRQ:   \t\t %u\nGPU UUID: \t %s\nVideo BIOS: \t 96.00.00.00.01\n"
                     "Bus Type: \t PCIe\nDMA Size: \t 47 bits\nDMA Mask: \t 0x7fffffffffff\n"
                     "Bus Location: \t %s\nDevice Minor: \t %u\nGPU Excluded:\t No\n",
                     card->name, 100 + card->slot, card->uuid, card->pci, card->minor);
        mkdir(PATH(CAPABILITIES, root, card->minor), 0755);
        mkdir(PATH(CAPABILITIES "/mig", root, card->minor), 0755);
        /* Last, because it is what tells the next caller that this step is unfinished. */
        if (card->spare_minor != card->minor) remove_tree(PATH(CAPABILITIES, root, card->spare_minor));
    }
    publish_instances(root, card);
}

void card_publish(const char *root, const struct card *card) {
    if (card->wsl) return;
    if (card->bound) publish_bound(root, card);
    publish_persistenced(root, card);
}
