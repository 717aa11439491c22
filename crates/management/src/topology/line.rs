//! The grammar of one line.

use super::{NodeKind, Rates};
use wire::Guid;

#[derive(Debug)]
pub enum Line<'a> {
    Nothing,
    Node(NodeLine<'a>),
    Port(PortLine<'a>),
    /// `name=value`, or `name+value` for a number relative to the last one set.
    Setting {
        name: &'a str,
        value: u64,
        relative: bool,
        port_guid: Option<Guid>,
    },
    /// Starts a namespace for node ids.
    Module(&'a str),
    Include(&'a str),
}

#[derive(Debug)]
pub struct NodeLine<'a> {
    pub kind: NodeKind,
    pub port_count: u8,
    pub id: &'a str,
    pub description: Option<&'a str>,
    pub enhanced_port_0: bool,
    pub address: AddressNote,
}

#[derive(Debug)]
pub struct PortLine<'a> {
    pub number: u8,
    pub guid: Option<Guid>,
    /// `name` is a name for this port, and not the other end of its cable.
    pub is_alias: bool,
    pub name: &'a str,
    pub remote_port: u8,
    pub address: AddressNote,
    pub rate: RateNote,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct AddressNote {
    pub lid: Option<u64>,
    pub lmc: Option<u64>,
}

/// What the file says about a rate. The masks are PortInfo's.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateNote {
    named: Option<Rates>,
    widths: Option<u8>,
    speeds: Option<u8>,
    extended_speeds: Option<u8>,
}

impl RateNote {
    /// Returns whether `name` is that of a width or speed.
    pub fn set(&mut self, name: &str, value: u64) -> Result<bool, String> {
        let (field, value, range) = match name {
            // ibsim's examples give `w` in lanes. As masks, 1 and 12 mean the same, but 4 does not.
            "w" if value == 4 => (&mut self.widths, 2, 1..=31),
            "w" | "width" => (&mut self.widths, value, 1..=31),
            "s" | "speed" => (&mut self.speeds, if value == 0 { 4 } else { value }, 1..=7),
            "e" | "extspeed" => (&mut self.extended_speeds, value, 0..=15),
            _ => return Ok(false),
        };
        if !range.contains(&value) {
            return Err(format!("{name}={value} is not from {} to {}", range.start(), range.end()));
        }
        *field = Some(value as u8);
        Ok(true)
    }

    pub fn applied_to(self, rate: Rates) -> Rates {
        let extended = self.extended_speeds.map(|speeds| speeds << Rates::EXTENDED_SHIFT);
        let speeds = match (self.speeds, extended) {
            (None, None) => rate.speeds,
            (basic, extended) => basic.unwrap_or(Rates::BASIC_SPEEDS) | extended.unwrap_or(0),
        };
        self.named.unwrap_or(Rates { widths: self.widths.unwrap_or(rate.widths), speeds }.best())
    }
}

pub fn parse(text: &str) -> Result<Line<'_>, String> {
    let mut cursor = Cursor(text.trim());
    if cursor.0.starts_with(['[', '@']) {
        return port(cursor).map(Line::Port);
    }
    let word = cursor.word();
    let is = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
    let line = if word.is_empty() && cursor.is_at_end() {
        Line::Nothing
    } else if is(&["Switch"]) {
        return node(NodeKind::Switch, cursor);
    } else if is(&["Hca", "Ca"]) {
        return node(NodeKind::Host, cursor);
    } else if is(&["Rt"]) {
        return node(NodeKind::Router, cursor);
    } else if is(&["Chassis", "Non-Chassis", "Hostname"]) {
        // The headings of `ibnetdiscover --grouping`.
        return Ok(Line::Nothing);
    } else if is(&["ibwarn"]) || text.contains("query_smp.c:") {
        // Its complaints about nodes that did not answer, saved along with its output.
        return Ok(Line::Nothing);
    } else if is(&["do"]) {
        return Err("ibsim's console commands cannot be run; remove this line".into());
    } else if is(&["include"]) {
        Line::Include(cursor.quoted("a file name")?)
    } else if is(&["module"]) && cursor.take('=') {
        Line::Module(cursor.quoted("the module's name")?)
    } else if let relative = cursor.take('+')
        && (cursor.take('=') || relative)
    {
        let value = cursor.number("a value")?;
        Line::Setting { name: word, value, relative, port_guid: cursor.guid()? }
    } else {
        let start = Cursor(text.trim());
        return Err(start.expected("Switch, Hca, Ca, Rt, a [port] or a setting"));
    };
    cursor.comment()?;
    Ok(line)
}

fn node(kind: NodeKind, mut cursor: Cursor<'_>) -> Result<Line<'_>, String> {
    let port_count = cursor.port_number("the number of ports")?;
    let id = cursor.quoted("the node's name")?;
    let comment = cursor.comment()?;
    let (description, notes) = match split_at_quotes(comment) {
        Some(("", description, notes)) => (Some(description), notes),
        // Early versions of ibnetdiscover wrote descriptions without quotes.
        _ if is_made_from_guid(id) && !comment.is_empty() => {
            let ends = [" enhanced port ", " base port ", " port 0 ", " lid "];
            let end = ends.iter().filter_map(|end| comment.find(end)).min();
            let (description, notes) = comment.split_at(end.unwrap_or(comment.len()));
            (Some(description).filter(|_| !comment.starts_with("lid ")), notes)
        }
        _ => (None, comment),
    };
    Ok(Line::Node(NodeLine {
        kind,
        port_count,
        id,
        description,
        enhanced_port_0: notes.contains("enhanced port 0"),
        address: address_in(if description.is_some() { notes } else { comment }),
    }))
}

fn port(mut cursor: Cursor<'_>) -> Result<PortLine<'_>, String> {
    let is_alias = cursor.take('@');
    let number = cursor.bracketed_port()?.ok_or_else(|| cursor.expected("a [port]"))?;
    let guid = cursor.guid()?;
    let name = cursor.quoted("the name of the node at the other end")?;
    let remote_port = cursor.bracketed_port()?.unwrap_or(1);
    cursor.guid()?;

    let mut rate = RateNote::default();
    while !cursor.is_at_end() {
        let before = cursor;
        let option = cursor.word();
        if !(cursor.take('=') && rate.set(option, cursor.number("a value")?)?) {
            return Err(before.expected("w=, s=, e= or a # comment"));
        }
    }
    let comment = cursor.comment()?;
    // A LID after the other end's description is that end's.
    let (own, _, link) = split_at_quotes(comment).unwrap_or((comment, "", comment));
    for word in link.split_whitespace() {
        rate.named = Rates::named(word).or(rate.named);
        if let Some((option @ ("w" | "s" | "e"), value)) = word.split_once('=')
            && let Some(value) = number_in(value)
        {
            rate.set(option, value)?;
        }
    }
    Ok(PortLine { number, guid, is_alias, name, remote_port, address: address_in(own), rate })
}

/// What comes before the first quotation mark, between it and the last, and after that.
fn split_at_quotes(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once('"')?;
    let (inside, after) = rest.rsplit_once('"')?;
    Some((before, inside, after))
}

fn is_made_from_guid(id: &str) -> bool {
    id.split_once('-').is_some_and(|(kind, guid)| kind.len() == 1 && guid.len() == 16)
}

fn address_in(notes: &str) -> AddressNote {
    let after = |name: &str| {
        let mut words = notes.split([' ', '\t', ',', '=']).filter(|word| !word.is_empty());
        words.find(|word| word.eq_ignore_ascii_case(name)).and(words.next()).and_then(number_in)
    };
    AddressNote { lid: after("lid"), lmc: after("lmc") }
}

fn number_in(word: &str) -> Option<u64> {
    match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.parse().ok(),
    }
}

/// The rest of a line. Each method skips the space before what it takes.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn is_at_end(&self) -> bool {
        matches!(self.0.trim_start().chars().next(), None | Some('#'))
    }

    fn take(&mut self, mark: char) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn require(&mut self, mark: char) -> Result<(), String> {
        if self.take(mark) { Ok(()) } else { Err(self.expected(&format!("`{mark}`"))) }
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        word
    }

    fn number(&mut self, what: &str) -> Result<u64, String> {
        let before = *self;
        number_in(self.word()).ok_or_else(|| before.expected(what))
    }

    fn port_number(&mut self, what: &str) -> Result<u8, String> {
        match self.number(what)? {
            number @ 1..=254 => Ok(number as u8),
            number => Err(format!("{what} must be from 1 to 254, not {number}")),
        }
    }

    /// `[3]`, perhaps followed by the number on the chassis, as in `[3][ext 7]`.
    fn bracketed_port(&mut self) -> Result<Option<u8>, String> {
        if !self.take('[') {
            return Ok(None);
        }
        let number = self.port_number("a port's number")?;
        self.require(']')?;
        if let Some(rest) = self.0.strip_prefix("[ext") {
            self.0 = rest;
            self.number("an external port's number")?;
            self.require(']')?;
        }
        Ok(Some(number))
    }

    /// Hexadecimal, in parentheses.
    fn guid(&mut self) -> Result<Option<Guid>, String> {
        if !self.take('(') {
            return Ok(None);
        }
        let before = *self;
        let guid = u64::from_str_radix(self.word().trim_start_matches("0x"), 16);
        let guid = guid.map_err(|_| before.expected("a GUID in hexadecimal"))?;
        self.require(')')?;
        Ok(Some(Guid(guid)))
    }

    fn quoted(&mut self, what: &str) -> Result<&'a str, String> {
        if !self.take('"') {
            return Err(self.expected(&format!("{what} in double quotes")));
        }
        let unclosed = || format!("{what} has no closing quote");
        let (inside, rest) = self.0.split_once('"').ok_or_else(unclosed)?;
        self.0 = rest;
        Ok(inside)
    }

    /// The text of the comment, if any, with which the line must now end.
    fn comment(&mut self) -> Result<&'a str, String> {
        if !self.is_at_end() {
            return Err(self.expected("the end of the line or a # comment"));
        }
        self.take('#');
        Ok(self.0.trim())
    }

    fn expected(&self, what: &str) -> String {
        match self.0.trim().chars().take(30).collect::<String>() {
            found if found.is_empty() => format!("expected {what}, but the line ends"),
            found => format!("expected {what}, but found {found:?}"),
        }
    }
}
