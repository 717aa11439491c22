/* Checks that a device file's descriptor behaves as the kernel's would, using rdma_cm's own ABI. */
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_user_cm.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define COMMAND(fd, code, body, out) command(fd, RDMA_USER_CM_CMD_##code, &(body), sizeof(body), out)

static int command(int fd, uint32_t code, const void *body, uint16_t in, uint16_t out)
{
	struct {
		struct rdma_ucm_cmd_hdr header;
		char body[512];
	} message = { { code, in, out } };

	memcpy(message.body, body, in);
	return write(fd, &message, sizeof(message.header) + in) < 0 ? errno : 0;
}

static int open_channel(int flags)
{
	int fd = open("/dev/infiniband/rdma_cm", O_RDWR | flags);

	assert(fd >= 0);
	return fd;
}

static void raise_event(int fd)
{
	struct sockaddr_in to = { AF_INET, htons(7), { htonl(INADDR_LOOPBACK) } };
	struct rdma_ucm_create_id_resp created;
	struct rdma_ucm_create_id create = { 1, (uintptr_t)&created, RDMA_PS_TCP };
	struct rdma_ucm_resolve_ip resolve = { .timeout_ms = 1000 };

	assert(!COMMAND(fd, CREATE_ID, create, sizeof(created)));
	resolve.id = created.id;
	memcpy(&resolve.dst_addr, &to, sizeof(to));
	assert(!COMMAND(fd, RESOLVE_IP, resolve, 0));
}

static int take_event(int fd)
{
	struct rdma_ucm_event_resp event;
	struct rdma_ucm_get_event get = { (uintptr_t)&event };

	return COMMAND(fd, GET_EVENT, get, sizeof(event));
}

static int is_readable(int fd)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, 0);
}

static void readable_exactly_while_events_wait(void)
{
	int fd = open_channel(O_NONBLOCK), set = epoll_create1(0);
	struct epoll_event event = { EPOLLIN };

	assert(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	assert(!is_readable(fd) && take_event(fd) == EAGAIN);
	raise_event(fd);
	raise_event(fd);
	for (int left = 2; left; left--)
		assert(is_readable(fd) && epoll_wait(set, &event, 1, 0) == 1 && !take_event(fd));
	assert(!is_readable(fd) && !epoll_wait(set, &event, 1, 0) && take_event(fd) == EAGAIN);
}

static void duplicates_and_children_share_the_file(void)
{
	int fd = open_channel(0), status;
	int copies[] = { dup(fd), dup2(fd, 90), dup3(fd, 91, O_CLOEXEC), fcntl(fd, F_DUPFD, 92) };
	struct stat found;

	assert(!fcntl(fd, F_GETFD) && fcntl(open_channel(O_CLOEXEC), F_GETFD) == FD_CLOEXEC);
	close(fd);
	for (int i = 0; i < 4; i++) {
		assert(!fstat(copies[i], &found) && S_ISCHR(found.st_mode));
		if (!fork()) {
			raise_event(copies[i]);
			_exit(0);
		}
		assert(!take_event(copies[3 - i]) && wait(&status) > 0 && !status);
	}
}

static void ignore(int signal)
{
}

static void a_signal_interrupts_a_wait(void)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 5000 }, { 0, 5000 } }, NULL);
	assert(take_event(open_channel(0)) == EINTR);
	setitimer(ITIMER_REAL, &(struct itimerval){}, NULL);
}

static void *take_events(void *fd)
{
	for (int i = 0; i < 200; i++)
		assert(!take_event(*(int *)fd));
	return NULL;
}

static void waiting_threads_hold_nobody_up_and_can_be_cancelled(void)
{
	int fd = open_channel(0);
	pthread_t threads[3];
	void *result;

	for (int i = 0; i < 3; i++)
		pthread_create(&threads[i], NULL, take_events, &fd);
	for (int i = 0; i < 600; i++)
		raise_event(fd);
	for (int i = 0; i < 3; i++)
		pthread_join(threads[i], NULL);
	assert(!is_readable(fd));

	pthread_create(&threads[0], NULL, take_events, &fd);
	raise_event(fd);
	while (is_readable(fd))
		sched_yield();
	assert(!pthread_cancel(threads[0]) && !pthread_join(threads[0], &result));
	assert(result == PTHREAD_CANCELED);
	raise_event(fd);
	assert(!take_event(fd));
}

/* The numbers that were the library's now belong to the program's own sockets. */
static void closing_everything_is_safe(void)
{
	int ends[20][2];
	char byte;

	assert(!close_range(3, ~0U, 0));
	for (int i = 0; i < 20; i++)
		assert(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends[i]));
	raise_event(open_channel(0));
	for (int i = 0; i < 20; i++) {
		assert(!is_readable(ends[i][0]) && !is_readable(ends[i][1]));
		assert(write(ends[i][0], "x", 1) == 1 && read(ends[i][1], &byte, 1) == 1);
	}
}

int main(void)
{
	readable_exactly_while_events_wait();
	duplicates_and_children_share_the_file();
	a_signal_interrupts_a_wait();
	waiting_threads_hold_nobody_up_and_can_be_cancelled();
	closing_everything_is_safe();
	return 0;
}
