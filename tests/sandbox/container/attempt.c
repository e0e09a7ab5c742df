/* `attempt` reports which system calls work; `attempt MIB` holds that much memory for a while. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static void report(const char *name, long result) {
    printf("%s %d\n", name, result < 0 ? errno : 0);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        for (int held = 0; held < atoi(argv[1]); held++) {
            char *block = malloc(1 << 20);
            if (!block) return 1;
            memset(block, 1, 1 << 20);
        }
        return sleep(10);
    }
    /* The arguments are invalid, so without the filter each fails with another error. */
    int pair[2];
    report("ptrace", syscall(SYS_ptrace, 2, -1, 0, 0));
    report("process_vm_writev", syscall(SYS_process_vm_writev, -1, 0, 0, 0, 0, 1));
    report("keyctl", syscall(SYS_keyctl, -1, 0, 0, 0, 0));
    report("add_key", syscall(SYS_add_key, 0, 0, 0, 0, 0));
    report("bpf", syscall(SYS_bpf, -1, 0, 0));
    report("setns", syscall(SYS_setns, -1, 0));
    report("unshare", unshare(CLONE_NEWUSER | 1));
    report("clone", syscall(SYS_clone, CLONE_NEWUSER | CLONE_FS, 0, 0, 0, 0));
    report("tiocsti", ioctl(-1, TIOCSTI, "x"));
    report("tiocsti_wide", syscall(SYS_ioctl, -1, TIOCSTI | 1UL << 32, "x"));
    report("clone3", syscall(SYS_clone3, 0, 0));
    report("io_uring", syscall(SYS_io_uring_setup, 0, 0));
    report("vsock", socket(AF_VSOCK, -1, 0));
    report("socketpair", socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    report("inet", socket(AF_INET, SOCK_STREAM, 0));
    return 0;
}
