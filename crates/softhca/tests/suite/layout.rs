//! Holds our structs and constants against the installed headers, by compiling assertions.

use crate::behaviour::newest_verbs;
use crate::harness::prepare;
use abi::layout::Struct;
use std::fmt::Write;
use std::process::Command;

/// What Debian 12's kernel headers do not have yet.
const SINCE_LINUX_6_1: [&str; 2] = ["IB_UVERBS_DEVICE_FLUSH_", "IB_UVERBS_DEVICE_ATOMIC_WRITE"];

/// What Debian 12's rdma-core 44 does not have yet. A struct with such a member is shorter there.
const SINCE_44: [&str; 20] = [
    "IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_",
    "IBV_FLUSH_",
    "ibv_dmah",
    "ibv_dmah_init_attr",
    "ibv_mr_init_attr",
    "active_speed_ex",
    "wr_flush",
    "alloc_buf",
    "free_buf",
    "dm_export_dmabuf_fd",
    "reg_mr_ex",
    "alloc_dmah",
    "dealloc_dmah",
    "IBV_REG_MR_",
    "IBV_DMAH_",
    "IBV_TPH_",
    "IBV_ODP_SUPPORT_FLUSH",
    "IBV_ODP_SUPPORT_ATOMIC_WRITE",
    "IBV_QP_EX_WITH_FLUSH",
    "IBV_QUERY_QP_DATA_IN_ORDER_",
];

fn assertions(
    Struct { c_type, size, fields }: &Struct,
    lacks: impl Fn(&str) -> bool,
) -> Vec<String> {
    let mut facts = Vec::new();
    if !fields.iter().any(|field| lacks(field.name)) {
        facts.push(format!("sizeof({c_type}) == {size}"));
    }
    for field in *fields {
        let (name, offset) = (field.name.trim_start_matches("r#"), field.offset);
        if lacks(name) || name.starts_with("unused") || name == "base" {
            continue;
        }
        facts.push(format!("sizeof(({c_type}){{}}.{name}) == {}", field.size));
        facts.push(match *c_type {
            "struct verbs_context" => {
                format!("sizeof({c_type}) - offsetof({c_type}, {name}) == {}", size - offset)
            }
            _ => format!("offsetof({c_type}, {name}) == {offset}"),
        });
    }
    facts
}

fn compare(flags: &str, missing: &[&str]) {
    let lacks =
        |name: &str| missing.iter().chain(&SINCE_LINUX_6_1).any(|start| name.starts_with(start));
    let structs = (abi::STRUCTS.into_iter().flatten())
        .filter(|layout| !lacks(layout.c_type.trim_start_matches("struct ")))
        .flat_map(|layout| assertions(layout, lacks));
    let constants = (abi::CONSTANTS.iter())
        .filter(|(name, _)| !lacks(name))
        .map(|(name, value)| format!("{name} == {value}"));

    let mut source = String::new();
    for header in ["infiniband/sa.h", "rdma/ib_user_sa.h", "rdma/ib_user_verbs.h"] {
        writeln!(source, "#include <{header}>").unwrap();
    }
    for fact in structs.chain(constants) {
        writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let compile = format!(r#"cc -fsyntax-only "$0" {flags}"#);
    prepare(Command::new("sh").args(["-c", &compile]).arg(file.path()));
}

#[test]
fn agrees_with_rdma_core_65() {
    compare(&newest_verbs(), &[]);
}

#[test]
fn agrees_with_debians_headers() {
    compare("", &SINCE_44);
}
