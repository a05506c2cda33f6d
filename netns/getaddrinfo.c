/* Prints a name's first IPv4 address, or why it has none, as the C library that it is built with sees it. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    struct addrinfo hints = {.ai_family = AF_INET}, *found;
    if (argc != 2)
        return 2;
    int error = getaddrinfo(argv[1], NULL, &hints, &found);
    if (error)
        puts(error == EAI_NONAME ? "no such name" : gai_strerror(error));
    else
        puts(inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr));
    return 0;
}
