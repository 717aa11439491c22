//! `softhca status` and `softhca top`.

use crate::behaviour::{Side, finish, start};
use crate::harness::{Host, free_port, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::fs;

#[test]
fn status_shows_objects_and_keeps_names_as_text() {
    let host = Host::isolated();
    let side = Side::local(&host);
    let sides = start("behaviour", side, side, "causes.starving");
    let mut processes = Vec::new();
    sides[0].wait_until("a send waited for a receive", || {
        processes = host.status()["processes"].as_array().cloned().unwrap_or_default();
        processes.sort_by_key(|process| process["objects"]["qps"][0]["starved"] == true);
        processes.get(1).is_some_and(|last| last["objects"]["qps"][0]["starved"] == true)
    });
    let (sender, receiver) = (&processes[0]["objects"], &processes[1]["objects"]);
    assert_eq!(processes[0]["program"]["command"], "\x1b[2J\"\n");
    let qp = &sender["qps"][0];
    assert_eq!((&qp["service"], &qp["state"]), (&json!("RC"), &json!("RTS")));
    assert_eq!(qp["send_queue"], json!({"used": 1, "capacity": 85}));
    let peer = &receiver["qps"][0]["number"];
    assert_eq!(qp["peer"], json!({"qp": peer, "address": "::ffff:192.0.2.1", "path": "direct"}));
    assert_eq!(sender["regions"][0]["length"], 256 << 10);
    assert_eq!(sender["dma_handles"][0]["processing_hint"], 2);

    let text = host.command("softhca status").succeeds().stdout;
    assert!(text.contains(r#"\u{1b}[2J"\n"#) && !text.contains('\x1b'));
    assert!(text.contains("starved"));
    fs::write(host.path("go"), "").unwrap();
    finish(sides);
}

#[test]
fn status_survives_a_stopped_process_and_a_missing_fabric() {
    let host = Host::isolated();
    assert!(host.command("softhca status").fails().stderr.contains("is not running"));
    let server = host.run("rping -s -a 192.0.2.1 -p 7000").start();
    wait_until("the server has opened the device and listens", || {
        let status = host.status();
        status["processes"][0]["objects"].is_object() && status["listeners"][0].is_object()
    });
    server.signal(Signal::STOP);
    let mut status = Value::Null;
    wait_until("it no longer answers", || {
        status = host.status();
        status["processes"][0]["objects"].is_null()
    });
    assert_eq!(status["processes"][0]["program"]["pid"], server.pid().as_raw_pid());
    assert_eq!(status["listeners"][0]["address"], "192.0.2.1:7000");
}

#[test]
fn top_draws_rates_in_a_terminal_of_any_size() {
    let host = Host::new();
    assert!(host.command("softhca top").fails().stderr.contains("needs a terminal"));
    let tmux = |line: &str| host.command(&format!("tmux -u -S tmux {line}"));
    let _terminal = tmux("-D").env("SHELL", "/bin/sh").start();
    wait_until("tmux listens", || host.path("tmux").exists());
    tmux("new-session -d -x 80 -y 24 'softhca top --interval 0.1; echo ended $?; cat'").succeeds();
    let shows = |pieces: &[&str]| {
        wait_until(&format!("the screen shows {pieces:?}"), || {
            let screen = tmux("capture-pane -p").start().quietly().succeeds().stdout;
            pieces.iter().all(|piece| screen.contains(piece))
        });
    };
    shows(&["not running"]);

    let port = free_port();
    let program = format!("ibv_rc_pingpong -e -g 0 -n 100000000 -p {port}");
    let server = host.run(&program).start();
    server.wait_for_listener(port);
    let _client = host.run(&format!("{program} localhost")).start();
    shows(&["ibv_rc_pingpong", "B/s", "█", "RTS", "direct"]);
    for (size, piece) in [("-x 8 -y 3", "Fabric"), ("-x 200 -y 50", "at fe80::")] {
        tmux(&format!("resize-window {size}")).succeeds();
        shows(&[piece]);
    }
    tmux("send-keys q").succeeds();
    shows(&["ended 0"]);
    tmux("kill-server").succeeds();
}
