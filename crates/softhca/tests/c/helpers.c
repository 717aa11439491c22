/* Prints what the functions that need no device make of a range of inputs. */
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <stdio.h>

/* These are exported, but in no installed header. */
int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer, size_t size);
const char *ibv_get_sysfs_path(void);

/* Copies a struct whose bytes all differ, and prints the named members of the result. */
#define CONVERT(function, to_type, from_type, ...)                                                 \
    do {                                                                                           \
        struct to_type to = {};                                                                    \
        struct from_type from;                                                                     \
        for (size_t i = 0; i < sizeof from; i++) ((unsigned char *)&from)[i] = i + 1;              \
        void function(struct to_type *, struct from_type *);                                       \
        function(&to, &from);                                                                      \
        const unsigned long members[] = {__VA_ARGS__};                                             \
        for (size_t i = 0; i < sizeof members / sizeof *members; i++) printf("%lx ", members[i]);  \
        puts(#function);                                                                           \
    } while (0)

#define ADDRESS(a)                                                                                 \
    a.grh.dgid.global.subnet_prefix, a.grh.dgid.global.interface_id, a.grh.flow_label,             \
        a.grh.sgid_index, a.grh.hop_limit, a.grh.traffic_class, a.dlid, a.sl, a.src_path_bits,     \
        a.static_rate, a.is_global, a.port_num

#define PATH                                                                                       \
    to.dlid, to.slid, to.raw_traffic, to.flow_label, to.hop_limit, to.traffic_class,               \
        to.reversible, to.numb_path, to.pkey, to.sl, to.mtu_selector, to.mtu, to.rate_selector,    \
        to.rate, to.packet_life_time_selector, to.packet_life_time, to.preference

int main(void) {
    for (int i = -2; i < 30; i++) {
        printf("%d: %s, %s, %s, %s, %d, %d, %d\n", i, ibv_node_type_str(i), ibv_port_state_str(i),
               ibv_event_type_str(i), ibv_wc_status_str(i), ibv_rate_to_mult(i),
               ibv_rate_to_mbps(i), mbps_to_ibv_rate(ibv_rate_to_mbps(i)));
        if (i != 12 && i != 13) puts(ibv_wr_opcode_str(i)); /* which the stock library lacks */
    }
    for (int i = -1; i < 500; i++) printf("%d ", mult_to_ibv_rate(i));

    CONVERT(ibv_copy_ah_attr_from_kern, ibv_ah_attr, ib_uverbs_ah_attr, ADDRESS(to));
    CONVERT(ibv_copy_qp_attr_from_kern, ibv_qp_attr, ib_uverbs_qp_attr, to.qp_state,
            to.cur_qp_state, to.path_mtu, to.path_mig_state, to.qkey, to.rq_psn, to.sq_psn,
            to.dest_qp_num, to.qp_access_flags, to.cap.max_send_wr, to.cap.max_recv_wr,
            to.cap.max_send_sge, to.cap.max_recv_sge, to.cap.max_inline_data, ADDRESS(to.ah_attr),
            ADDRESS(to.alt_ah_attr), to.pkey_index, to.alt_pkey_index, to.en_sqd_async_notify,
            to.sq_draining, to.max_rd_atomic, to.max_dest_rd_atomic, to.min_rnr_timer, to.port_num,
            to.timeout, to.retry_cnt, to.rnr_retry, to.alt_port_num, to.alt_timeout);
    CONVERT(ibv_copy_path_rec_from_kern, ibv_sa_path_rec, ib_user_path_rec, PATH, to.dgid.raw[15],
            to.sgid.raw[0]);
    CONVERT(ibv_copy_path_rec_to_kern, ib_user_path_rec, ibv_sa_path_rec, PATH, to.dgid[15],
            to.sgid[0]);

    for (size_t size = 4; size <= 8; size++) {
        char text[8] = "";
        int length = ibv_read_sysfs_file("/proc/sys/kernel", "ostype", text, size);
        printf("%d %s\n", length, length < 0 ? "" : text);
    }
    printf("%s %d\n", ibv_get_sysfs_path(), ibv_read_sysfs_file("/", "absent", (char[8]){}, 8));
}
