// Lists the devices with the C++ library, which has its own ways into libc.
#include <filesystem>
#include <fstream>
#include <iostream>

int main()
{
	for (const auto &device : std::filesystem::directory_iterator("/sys/class/infiniband")) {
		std::string layer;

		std::ifstream(device.path() / "ports/1/link_layer") >> layer;
		std::cout << std::filesystem::canonical(device).string() << ' ' << layer << '\n';
	}
	return !std::filesystem::is_character_file("/dev/infiniband/uverbs0");
}
