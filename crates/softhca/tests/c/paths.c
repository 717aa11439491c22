/* Reaches the device's files by each of libc's ways, and checks that other files are left alone. */
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CLASS "/sys/class/infiniband"
#define DEVICE CLASS "/softhca0"
#define FUNCTION "/sys/devices/pci7368:00/7368:00:00.0"

static void holds_node_type(int fd)
{
	char text[16] = "";

	assert(read(fd, text, sizeof(text)) == 6 && !strcmp(text, "1: CA\n"));
	assert(!close(fd));
}

static void attributes_open(void)
{
	char text[16];
	FILE *file = fopen(DEVICE "/ports/1/state", "r");

	assert(file && fgets(text, sizeof(text), file) && !strcmp(text, "4: ACTIVE\n"));
	fclose(file);
	holds_node_type(open(DEVICE "/node_type", O_RDONLY));
	holds_node_type(open("//sys/./class//infiniband/softhca0/node_type", O_RDONLY));
	holds_node_type(openat(open(DEVICE, O_DIRECTORY), "node_type", O_RDONLY));
	holds_node_type(openat(open("/", O_DIRECTORY), DEVICE "/node_type" + 1, O_RDONLY));
	assert(open(DEVICE "/node_type", O_WRONLY | O_TRUNC) == -1 && errno == EACCES);
	assert(!fopen(DEVICE "/node_type", "w") && errno == EACCES);
	assert(open(CLASS "/mlx5_0/node_type", O_RDONLY) == -1 && errno == ENOENT);
}

static void directories_list(void)
{
	struct dirent **names;
	glob_t found;

	assert(scandir(CLASS, &names, NULL, alphasort) == 3 && !strcmp(names[2]->d_name, "softhca0"));
	assert(!closedir(opendir(DEVICE "/ports")));
	assert(!glob(CLASS "/*/ports/*", 0, NULL, &found) && found.gl_pathc == 1);
	assert(!strcmp(found.gl_pathv[0], DEVICE "/ports/1"));
	globfree(&found);
}

static void links_resolve(void)
{
	char path[PATH_MAX] = "";

	assert(readlink(CLASS "/softhca0", path, sizeof(path)) > 0 && !strncmp(path, "../../devices/", 14));
	assert(!strcmp(realpath(DEVICE "/device", path), FUNCTION));
	assert(!strcmp(realpath(DEVICE "/../..", NULL), FUNCTION));
	assert(!access(FUNCTION "/numa_node", R_OK));
}

static void device_files_are_character_devices(void)
{
	struct statx extended;
	struct stat status;

	assert(!stat("/dev/infiniband/uverbs0", &status) && S_ISCHR(status.st_mode));
	assert(!lstat("/dev/infiniband/rdma_cm", &status) && S_ISCHR(status.st_mode));
	assert(!statx(AT_FDCWD, "/dev/infiniband/rdma_cm", 0, STATX_TYPE, &extended));
	assert(S_ISCHR(extended.stx_mode));
	assert(!access("/dev/infiniband/uverbs0", R_OK | W_OK));
	assert(open("/dev/infiniband/umad7", O_RDWR) == -1 && errno == ENOENT);
}

static void other_files_are_untouched(void)
{
	struct stat status;
	int fd;

	umask(0);
	assert(!mkdir("infiniband", 0700));
	errno = EDOM;
	fd = open("infiniband/rdma_cm", O_CREAT | O_RDWR, 0640);
	assert(write(fd, "abc", 3) == 3 && !fstat(fd, &status) && errno == EDOM);
	assert(status.st_mode == (S_IFREG | 0640) && status.st_size == 3);
	assert(!stat("/sys/class/net/lo", &status));
}

int main(void)
{
	attributes_open();
	directories_list();
	links_resolve();
	device_files_are_character_devices();
	other_files_are_untouched();
	return 0;
}
