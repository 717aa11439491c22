//! Gathers the records of a file and its includes, leaving the names in them to be resolved.

use super::line::{self, AddressNote, Line, NodeLine, PortLine, RateNote};
use super::{
    Identity, MAX_BYTES, MAX_NODES, MAX_PORTS, NodeKind, NodePlan, PortPlan, Rates, ReadFile,
    TopologyError,
};
use std::path::{Path, PathBuf};
use wire::{Guid, Lid};

const MAX_FILES: usize = 4096;
const MAX_INCLUDE_DEPTH: usize = 16;
const LONGEST_NAME: usize = 256;
/// Where ibsim starts to number hosts and switches, so that scripts written for it carry over.
const FIRST_GUIDS: [u64; 3] = [0x10_0000, 0x20_0000, 0x30_0000];
/// The OpenIB Alliance's, for nodes that name no vendor.
const DEFAULT_VENDOR: u32 = 0x1405;

/// A line of one of [`Records::files`].
#[derive(Clone, Copy, Debug)]
pub struct Place {
    file: u16,
    pub line: u32,
}

pub struct NodeRecord {
    pub place: Place,
    pub plan: NodePlan,
    pub ports: Vec<PortRecord>,
    pub address: AddressNote,
}

pub struct PortRecord {
    pub place: Place,
    pub number: u8,
    pub target: Target,
    pub address: AddressNote,
}

pub enum Target {
    Port {
        id: String,
        number: u8,
    },
    /// The port that has this alias.
    Aliased(String),
    /// Nothing as yet: this port gets an alias, for others to connect to.
    Alias(String),
}

#[derive(Default)]
pub struct Records {
    files: Vec<PathBuf>,
    pub nodes: Vec<NodeRecord>,
}

impl Records {
    pub fn error(&self, place: Option<Place>, cause: String) -> TopologyError {
        let file = self.files[place.map_or(0, |place| place.file.into())].clone();
        TopologyError { file, line: place.map(|place| place.line), cause }
    }
}

pub fn read(file: &Path, read_file: &mut ReadFile) -> Result<Records, TopologyError> {
    let mut reader = Reader {
        records: Records::default(),
        bytes: 0,
        ports: 0,
        module: String::new(),
        guid_bases: FIRST_GUIDS,
        next_guids: FIRST_GUIDS,
        device_id: 0,
        rate: RateNote::default(),
        next_node: NextNode::default(),
    };
    reader.file(file, read_file, None, 0)?;
    Ok(reader.records)
}

/// Settings that hold for one node only.
#[derive(Default)]
struct NextNode {
    vendor_id: Option<u32>,
    system_image_guid: Option<Guid>,
    switch_port_guid: Option<Guid>,
}

struct Reader {
    records: Records,
    bytes: usize,
    ports: usize,
    module: String,
    /// For each [`NodeKind`], the GUID that was last set outright.
    guid_bases: [u64; 3],
    next_guids: [u64; 3],
    device_id: u16,
    rate: RateNote,
    next_node: NextNode,
}

impl Reader {
    fn file(
        &mut self,
        path: &Path,
        read_file: &mut ReadFile,
        included_at: Option<Place>,
        depth: usize,
    ) -> Result<(), TopologyError> {
        let file = self.records.files.len() as u16;
        self.records.files.push(path.into());
        let contents = self.contents(path, read_file, depth);
        let contents = contents.map_err(|cause| self.records.error(included_at, cause))?;
        let text = String::from_utf8_lossy(&contents);
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (text, line) in lines.zip(1..) {
            let place = Place { file, line };
            let outcome = match line::parse(text) {
                Ok(Line::Nothing) => Ok(()),
                Ok(Line::Node(node)) => self.node(place, node),
                Ok(Line::Port(port)) => self.port(place, port),
                Ok(Line::Setting { name, value, relative, port_guid }) => {
                    self.setting(&name.to_ascii_lowercase(), value, relative, port_guid)
                }
                Ok(Line::Module(name)) => checked(name).map(|name| self.module = name.into()),
                Ok(Line::Include(name)) => {
                    Ok(self.file(&path.with_file_name(name), read_file, Some(place), depth + 1)?)
                }
                Err(cause) => Err(cause),
            };
            outcome.map_err(|cause| self.records.error(Some(place), cause))?;
        }
        Ok(())
    }

    fn contents(
        &mut self,
        path: &Path,
        read_file: &mut ReadFile,
        depth: usize,
    ) -> Result<Vec<u8>, String> {
        if depth > MAX_INCLUDE_DEPTH || self.records.files.len() > MAX_FILES {
            return Err(format!(
                "includes go past {MAX_INCLUDE_DEPTH} levels or {MAX_FILES} files"
            ));
        }
        let contents = read_file(path).map_err(|error| match depth {
            0 => error.to_string(),
            _ => format!("cannot read {}: {error}", path.display()),
        })?;
        self.bytes += contents.len();
        if self.bytes > MAX_BYTES {
            return Err(format!("a topology may have at most {} MiB of text", MAX_BYTES >> 20));
        }
        if contents.contains(&0) {
            return Err("this is not plain text; save it as UTF-8".into());
        }
        Ok(contents)
    }

    fn setting(
        &mut self,
        name: &str,
        value: u64,
        relative: bool,
        port_guid: Option<Guid>,
    ) -> Result<(), String> {
        let narrowed = |bits: u32| match value >> bits {
            0 => Ok(value as u32),
            _ => Err(format!("{name}={value:#x} has more than {bits} bits")),
        };
        match name {
            "vendid" => self.next_node.vendor_id = Some(narrowed(24)?),
            "devid" => self.device_id = narrowed(16)? as u16,
            "sysimgguid" => self.next_node.system_image_guid = Some(Guid(value)),
            "caguid" | "hcaguid" | "hcaguids" => self.set_guid(NodeKind::Host, value, relative),
            "rtguid" => self.set_guid(NodeKind::Router, value, relative),
            "switchguid" | "switchguids" => {
                self.set_guid(NodeKind::Switch, value, relative);
                self.next_node.switch_port_guid = port_guid;
            }
            "pdebug" => {}
            _ if self.rate.set(name, value)? => {}
            _ => return Err(format!("there is no setting called {name:?}")),
        }
        Ok(())
    }

    fn set_guid(&mut self, kind: NodeKind, value: u64, relative: bool) {
        let index = kind as usize - 1;
        if relative {
            self.next_guids[index] = self.guid_bases[index].wrapping_add(value);
        } else {
            (self.guid_bases[index], self.next_guids[index]) = (value, value);
        }
    }

    fn node(&mut self, place: Place, line: NodeLine) -> Result<(), String> {
        self.ports += usize::from(line.port_count);
        if self.records.nodes.len() == MAX_NODES || self.ports > MAX_PORTS {
            return Err(format!(
                "a topology may have at most {MAX_NODES} nodes and {MAX_PORTS} ports"
            ));
        }
        let settings = std::mem::take(&mut self.next_node);
        let is_switch = line.kind == NodeKind::Switch;
        let next_guid = &mut self.next_guids[line.kind as usize - 1];
        let guid = Guid(*next_guid);
        *next_guid =
            guid.0.wrapping_add(if is_switch { 1 } else { u64::from(line.port_count) + 1 });

        let id = self.qualified(checked(line.id)?);
        let identity = Identity {
            kind: line.kind,
            description: line.description.unwrap_or(&id).into(),
            id,
            guid,
            system_image_guid: settings.system_image_guid.unwrap_or(guid),
            vendor_id: settings.vendor_id.unwrap_or(DEFAULT_VENDOR),
            device_id: self.device_id,
            enhanced_port_0: is_switch && line.enhanced_port_0,
        };
        let ports = (identity.first_port()..=line.port_count).map(|number| PortPlan {
            guid: match is_switch {
                true => settings.switch_port_guid.unwrap_or(guid),
                false => Guid(guid.0.wrapping_add(number.into())),
            },
            lid: Lid::NONE,
            lmc: 0,
            best_rate: self.rate.applied_to(Rates::DEFAULT),
            peer: None,
        });
        let plan = NodePlan { ports: ports.collect(), identity };
        let record = NodeRecord { place, plan, ports: Vec::new(), address: line.address };
        self.records.nodes.push(record);
        Ok(())
    }

    fn port(&mut self, place: Place, line: PortLine) -> Result<(), String> {
        let name = checked(line.name)?;
        let target = match name.split_once('@') {
            _ if line.is_alias => Target::Alias(format!("{}@{name}", self.module)),
            Some(("", alias)) => Target::Aliased(format!("{}@{alias}", self.module)),
            Some(_) => Target::Aliased(name.into()),
            None => Target::Port { id: self.qualified(name), number: line.remote_port },
        };
        let node = self.records.nodes.last_mut().ok_or("a port comes before any node")?;
        let NodePlan { identity, ports } = &mut node.plan;
        let number = line.number;
        let port = ports.get_mut(usize::from(number - identity.first_port()));
        let port = port.ok_or_else(|| format!("{:?} has no port {number}", identity.id))?;
        if let Some(earlier) = node.ports.iter().find(|port| port.number == number) {
            let line = earlier.place.line;
            return Err(format!("port {number} of {:?} is already on line {line}", identity.id));
        }
        port.best_rate = line.rate.applied_to(port.best_rate);
        // A switch's ports share the address of its port 0.
        let mut address = AddressNote::default();
        if !identity.is_switch() {
            port.guid = line.guid.unwrap_or(port.guid);
            address = line.address;
        }
        node.ports.push(PortRecord { place, number, target, address });
        Ok(())
    }

    fn qualified(&self, name: &str) -> String {
        if self.module.is_empty() || name.contains('#') {
            return name.into();
        }
        format!("{}#{name}", self.module)
    }
}

fn checked(name: &str) -> Result<&str, String> {
    match name.len() {
        ..=LONGEST_NAME => Ok(name),
        _ => Err(format!("a name may have at most {LONGEST_NAME} bytes")),
    }
}
