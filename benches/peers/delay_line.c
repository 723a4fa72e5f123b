/* Carries frames between two TAP devices, each after a delay, and drops some at random.
 *
 * usage: delay_line DEVICE DEVICE DELAY_MILLISECONDS LOSS_FRACTION
 *
 * It does the work of netem, which not every kernel has. The devices have no offloads, so each frame is one
 * packet of at most the MTU. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { FRAMES_MAX = 1 << 15, FRAME_BYTES_MAX = 1600 };

/* The line sleeps this long while frames are under way, so that it takes little of a core. */
static const struct timespec TICK = {.tv_nsec = 250000};

struct frame {
    double due;
    int to;
    ssize_t len;
    char bytes[FRAME_BYTES_MAX];
};

/* The frames of both directions. All have the same delay, so the oldest is due first. */
static struct frame line[FRAMES_MAX];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int open_tap(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) < 0) err(1, "cannot open %s", name);
    return tap;
}

int main(int argc, char **argv) {
    if (argc != 5) errx(2, "usage: delay_line DEVICE DEVICE DELAY_MILLISECONDS LOSS_FRACTION");
    struct pollfd taps[2] = {{open_tap(argv[1]), POLLIN, 0}, {open_tap(argv[2]), POLLIN, 0}};
    double delay = atof(argv[3]) / 1000, loss = atof(argv[4]);
    size_t oldest = 0, next = 0;
    srand48(getpid());
    for (;;) {
        if (oldest == next) poll(taps, 2, -1);
        else nanosleep(&TICK, NULL);
        double time = now();
        for (int side = 0; side < 2; side++) {
            while (next - oldest < FRAMES_MAX) {
                struct frame *frame = &line[next % FRAMES_MAX];
                frame->len = read(taps[side].fd, frame->bytes, FRAME_BYTES_MAX);
                if (frame->len < 0) break;
                frame->due = time + delay;
                frame->to = taps[1 - side].fd;
                if (drand48() >= loss) next++;
            }
        }
        for (; oldest < next && line[oldest % FRAMES_MAX].due <= time; oldest++) {
            struct frame *frame = &line[oldest % FRAMES_MAX];
            /* A device that is down drops its frames. */
            if (write(frame->to, frame->bytes, frame->len) < 0) continue;
        }
    }
}
