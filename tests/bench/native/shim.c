//go:build system && cgo && linux

// These functions take the place of the C library's in the whole process, so
// libibverbs and its providers need no change. They hand what is meant for a
// device to machine.go, and everything else to Linux.

#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "_cgo_export.h"

enum { MAX_FD = 1024 };

static bool device_fds[MAX_FD];
uint64_t shim_doorbells;

static bool is_device(int fd) { return (unsigned)fd < MAX_FD && device_fds[fd]; }

static bool is_node(const char *path)
{
	static const char prefix[] = "/dev/infiniband/";
	return strncmp(path, prefix, sizeof prefix - 1) == 0;
}

// Without netlink, libibverbs looks for devices under $SYSFS_PATH.
int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
		errno = EPROTONOSUPPORT;
		return -1;
	}
	return syscall(SYS_socket, domain, type, protocol);
}

int stat(const char *path, struct stat *result)
{
	return fstatat(AT_FDCWD, is_node(path) ? "/dev/null" : path, result, 0);
}

int open(const char *path, int flags, ...)
{
	mode_t mode = 0;
	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
		va_list rest;
		va_start(rest, flags);
		mode = va_arg(rest, mode_t);
		va_end(rest);
	}
	int fd = openat(AT_FDCWD, is_node(path) ? "/dev/null" : path, flags, mode);
	if ((unsigned)fd < MAX_FD)
		device_fds[fd] = is_node(path);
	return fd;
}

int close(int fd)
{
	if (is_device(fd))
		device_fds[fd] = false;
	return syscall(SYS_close, fd);
}

int ioctl(int fd, unsigned long request, void *argument)
{
	if (!is_device(fd))
		return syscall(SYS_ioctl, fd, request, argument);
	errno = answerIoctl(argument);
	return errno ? -1 : 0;
}

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
	if (!is_device(fd))
		return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
	return (void *)answerMmap(offset, size);
}

// Commands go through ioctl, so a write to a device is rxe's doorbell.
ssize_t write(int fd, const void *data, size_t size)
{
	if (!is_device(fd))
		return syscall(SYS_write, fd, data, size);
	shim_doorbells++;
	return size;
}
