/* A simulator in C that needs only libzmq. Start `simmaster train --config outside.yaml`, then:
 *
 *     cc -O2 simulator.c -lzmq -lm -o simulator && ./simulator [PORT] [NAME]
 *
 * The little msgpack that it needs is written out by hand. docs/protocol.md describes the messages.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

enum { EPISODE_STEPS = 30, LONGEST_NAME = 31, PATIENCE_MS = 60000 };
enum { FIXMAP = 0x80, FIXARRAY = 0x90, FIXSTR = 0xa0, NIL = 0xc0, FALSE = 0xc2, TRUE = 0xc3, FLOAT32 = 0xca };

static void die(const char *why) {
    fprintf(stderr, "simulator: %s\n", why);
    exit(1);
}

static uint8_t *put_text(uint8_t *out, const char *text) { /* Up to 31 bytes. */
    size_t length = strlen(text);
    *out++ = FIXSTR | length;
    memcpy(out, text, length);
    return out + length;
}

static uint8_t *put_float(uint8_t *out, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    *out++ = FLOAT32;
    for (int shift = 24; shift >= 0; shift -= 8) *out++ = bits >> shift;
    return out;
}

/* [ident, "request", [position, goal], reward, is_over, {"truncated": is_over}]. A NaN reward is sent as nil. */
static void send_state(void *push, const char *ident, float position, float goal, float reward, int is_over) {
    uint8_t message[128], *out = message;
    *out++ = FIXARRAY | 6;
    out = put_text(put_text(out, ident), "request");
    *out++ = FIXARRAY | 2;
    out = put_float(put_float(out, position), goal);
    if (isnan(reward)) *out++ = NIL;
    else out = put_float(out, reward);
    *out++ = is_over ? TRUE : FALSE;
    *out++ = FIXMAP | 1;
    out = put_text(out, "truncated"); /* Every ending here is a time limit. */
    *out++ = is_over ? TRUE : FALSE;
    if (zmq_send(push, message, out - message, 0) < 0) die(zmq_strerror(zmq_errno()));
}

/* An integer below 128 is one byte of msgpack. Anything else here is a refusal, whose text is plain to see. */
static int receive_action(void *dealer) {
    uint8_t reply[512];
    int length = zmq_recv(dealer, reply, sizeof reply, 0);
    if (length < 0) die("no answer for a minute: the run must be over");
    if (length == 1 && reply[0] < 128) return reply[0];
    for (int i = 0; i < length && i < (int)sizeof reply; i++) fputc(reply[i] >= ' ' && reply[i] <= '~' ? reply[i] : ' ', stderr);
    die("the master refused a message");
    return 0;
}

static void connect_to(void *socket, int port) {
    char address[64];
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    if (zmq_connect(socket, address) != 0) die(zmq_strerror(zmq_errno()));
}

int main(int argc, char **argv) {
    int port = argc > 1 ? atoi(argv[1]) : 5555, patience = PATIENCE_MS;
    char ident[LONGEST_NAME + 1];
    if (argc > 2) snprintf(ident, sizeof ident, "%s", argv[2]);
    else snprintf(ident, sizeof ident, "c-%d", (int)getpid());
    srand(getpid());

    void *context = zmq_ctx_new(), *push = zmq_socket(context, ZMQ_PUSH), *dealer = zmq_socket(context, ZMQ_DEALER);
    zmq_setsockopt(dealer, ZMQ_IDENTITY, ident, strlen(ident)); /* Options come before connecting. */
    zmq_setsockopt(dealer, ZMQ_RCVTIMEO, &patience, sizeof patience);
    connect_to(push, port);
    connect_to(dealer, port + 1);

    for (float reward = NAN;; reward = 0) {
        float position = 0, goal = 2 * (rand() / (float)RAND_MAX) - 1;
        for (int step = 0; step < EPISODE_STEPS; step++) {
            send_state(push, ident, position, goal, reward, 0);
            position = fminf(1, fmaxf(-1, position + 0.1f * (receive_action(dealer) - 1)));
            reward = -fabsf(position - goal);
        }
        send_state(push, ident, position, goal, reward, 1); /* The last state gets no answer. */
    }
}
