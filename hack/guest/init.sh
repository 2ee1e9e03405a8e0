#!/busybox sh
# The guest's first process. If it ends, the kernel panics and QEMU exits.
set -eu
/busybox mkdir -p /bin /host /changes /new
/busybox --install -s /bin
export PATH=/bin
. /settings

for module in /*.ko; do
  insmod "$module"
done

# The host's files are read-only; whatever the guest writes stays in its memory.
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mkdir -p /new/lib/modules /new/etc/modprobe.d
mount -o bind "/new$modules" /new/lib/modules
# The host's own module options, such as device ids for vfio-pci, must not count here.
mount -t tmpfs tmpfs /new/etc/modprobe.d

export PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTHONPATH="$checkout"
exec /busybox switch_root /new "$python" -m hack.guest.agent
