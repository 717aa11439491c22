use super::*;

const DISCOVERED: &str = r#"#
# Topology file: generated on Sat Jan  2 12:00:00 2027

Non-Chassis Nodes

vendid=0x2c9
devid=0xcb20
sysimgguid=0xa0
switchguid=0xa1(a2)	#
Switch	36 "S-00000000000000a1"		# "rack "A" lid 9 # top" enhanced port 0 lid 3 lmc 0
[7][ext 1]	"H-00000000000000b0"[2](b5) 		# "node 1 HCA-1" lid 8 2xHDR s=4 w=16 v=4

vendid=0x2c9
devid=0x1017
caguid=0xb0
Ca	2 "H-00000000000000b0"		# "node 1 HCA-1"
[2](b5) 	"S-00000000000000a1"[7][ext 1]		# lid 8 lmc 2 "rack" lid 3 2xHDR
"#;

fn nodes(text: &str) -> Vec<NodePlan> {
    Topology::parse(text.as_bytes(), LinkKind::InfiniBand).unwrap().into_nodes()
}

fn port(node: u32, number: u8) -> Option<PortId> {
    Some(PortId { node: NodeId(node), number })
}

#[test]
fn ibnetdiscover_output_gives_names_addresses_and_rates() {
    let [host, switch] = &nodes(DISCOVERED)[..] else { panic!("not two nodes") };
    let expected = Identity {
        kind: NodeKind::Switch,
        id: "S-00000000000000a1".into(),
        description: r#"rack "A" lid 9 # top"#.into(),
        guid: Guid(0xa1),
        system_image_guid: Guid(0xa0),
        vendor_id: 0x2c9,
        device_id: 0xcb20,
        enhanced_port_0: true,
    };
    assert_eq!(switch.identity, expected);
    assert_eq!((switch.ports[0].guid, switch.ports[0].lid), (Guid(0xa2), Lid(3)));
    assert_eq!((switch.ports.len(), switch.ports[7].peer), (37, port(0, 2)));
    assert_eq!(host.identity.description, "node 1 HCA-1");
    let best_rate = Rates::named("2xHDR").unwrap();
    let cabled = PortPlan { guid: Guid(0xb5), lid: Lid(8), lmc: 2, best_rate, peer: port(1, 7) };
    assert_eq!((host.ports[0].peer, host.ports[1]), (None, cabled));
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    for saved in [
        DISCOVERED.replace('\n', "\r\n"),
        DISCOVERED.replace('\n', "\r"),
        format!("ibwarn: [7] mad_rpc: failed\nsrc/query_smp.c:195; umad (DR path)\n{DISCOVERED}"),
        DISCOVERED.replace('\t', "  "),
        DISCOVERED.replace('\n', " \n\n  # a remark\n  "),
        format!("\u{feff}{}", DISCOVERED.trim_end()),
    ] {
        assert_eq!(nodes(&saved), nodes(DISCOVERED), "{saved:?}");
    }
}

#[test]
fn a_typed_file_gets_ibsims_guids_and_options() {
    let nodes = nodes(
        "switch 4 \"core one\" # the only one\n[1] \"a\" w=12\n[2] \"b\" [2] w=4 s=2\n\
         hca 1 \"a\" # lid 0x10\nHCA 2 \"b\"",
    );
    let guids: Vec<_> = nodes.iter().map(|node| node.identity.guid.0).collect();
    assert_eq!(guids, [0x10_0000, 0x10_0002, 0x20_0000]);
    assert_eq!(nodes[2].identity.description, "core one");
    assert_eq!((nodes[0].ports[0].lid, nodes[0].ports[0].peer), (Lid(16), port(2, 1)));
    let rates = [1, 2].map(|number| Some(nodes[2].ports[number].best_rate));
    assert_eq!(rates, ["12xEDR", "4xDDR"].map(Rates::named));
}

#[test]
fn modules_and_aliases_join_included_files() {
    let mut read = |path: &Path| match path.to_str().unwrap() {
        "nets/top" => Ok(Vec::from(
            "module=\"a\"\ninclude \"rack\"\nmodule=\"b\"\ninclude \"rack\"\n\
             module=\"\"\nSwitch 2 \"core\"\n[1] \"a@up\"\n[2] \"b#host\"[1]",
        )),
        "nets/rack" => Ok(Vec::from("Hca 1 \"host\"\n@[1] \"up\"")),
        _ => Ok(Vec::from("include \"loop\"")),
    };
    let load = Topology::load(Path::new("nets/top"), LinkKind::InfiniBand, &mut read);
    let nodes = load.unwrap().into_nodes();
    assert_eq!(nodes[1].identity.id, "b#host");
    assert_eq!([nodes[2].ports[1].peer, nodes[2].ports[2].peer], [port(0, 1), port(1, 1)]);
    let endless = Topology::load(Path::new("loop"), LinkKind::InfiniBand, &mut read);
    assert!(endless.unwrap_err().cause.starts_with("includes go past 16 levels"));
}

#[test]
fn a_wrong_file_is_refused_with_its_line_and_the_cause() {
    for (text, message) in [
        ("", "topology: there is no Hca or Ca for programs to run on"),
        ("H\0c\0a\0", "topology: this is not plain text; save it as UTF-8"),
        ("\nSwich 8 'a'", "line 2: expected Switch, Hca, Ca, Rt, a [port] or a setting, but"),
        ("Hca 'a'", "line 1: expected the number of ports, but found"),
        ("Hca 255 'a'", "line 1: the number of ports must be from 1 to 254, not 255"),
        ("Hca 1 a", "line 1: expected the node's name in double quotes"),
        ("Hca 1 'a", "line 1: the node's name has no closing quote"),
        ("[1] 'a'[1]", "line 1: a port comes before any node"),
        ("Hca 1 'a'\nHca 1 'a'", "line 2: the node 'a' is also on line 1"),
        ("Hca 1 'a'\n[2] 'a'", "line 2: 'a' has no port 2"),
        ("Hca 1 'a'\n[1] 'b'", "line 2: no node is called 'b'"),
        ("Hca 1 'a'\n[1] 'a'[2]", "line 2: there is no port 'a'[2]"),
        ("Hca 1 'a'\n[1] 'a'[1]", "line 2: 'a'[1] is cabled to itself"),
        ("Hca 2 'a'\n[1] 'a'[2]\n[1] 'a'[2]", "line 3: port 1 of 'a' is already on line 2"),
        ("Hca 3 'a'\n[1] 'a'[3]\n[2] 'a'[3]", "line 3: 'a'[3] is cabled to both 'a'[2] and 'a'[1]"),
        ("Hca 2 'a'\n[1] 'a'[2] w=40", "line 2: w=40 is not from 1 to 31"),
        ("Hca 1 'a' # lid 5\nHca 1 'b' # lid 4 lmc 1", "line 2: lid 4 is also given on line 1"),
        ("Hca 1 'a' # lid 65537", "line 1: lid 65537 is past 49151"),
        ("caguid=1\nHca 1 'a'\ncaguid=1\nHca 1 'b'", "line 4: a node with GUID 0x1 is also on"),
        ("colour=1", "line 1: there is no setting called 'colour'"),
        ("include 'other'", "line 1: cannot read other"),
    ] {
        let error = Topology::parse(text.replace('\'', "\"").as_bytes(), LinkKind::InfiniBand);
        let error = error.unwrap_err().to_string();
        assert!(error.replace('"', "'").contains(message), "{error}");
    }
}

#[test]
fn counted_lids_pass_over_those_in_the_file() {
    let text = b"Switch 3 \"s\"\n[1] \"a\"\n[2] \"b\"\nHca 2 \"a\"\nHca 1 \"b\" # lid 65538 lmc 1";
    let mut topology = Topology::parse(text, LinkKind::OmniPath).unwrap();
    assert!(topology.clone().assign_lids(Lid(0xef_ffff)).is_err());
    assert!(topology.clone().assign_lids(Lid::NONE).is_err());
    topology.assign_lids(Lid(0x1_0001)).unwrap();
    let lids: Vec<_> = topology.into_nodes().iter().map(|node| node.ports[0].lid.0).collect();
    assert_eq!(lids, [0x1_0001, 0x1_0002, 0x1_0004]);
}
