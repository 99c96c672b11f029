// The WebSocket connection to the server. After a disconnection it reconnects and resumes the same session.

export const token = new URLSearchParams(location.search).get("token");

const NO_RECONNECT_CODE = 4000;  // the close code with which the server forbids reconnecting
const RECONNECT_DELAY_MS = 700;

export class Connection {
  commandCount = 0;  // the number of commands sent on the current socket

  // `onDisconnect` receives the server's reason if the connection is closed permanently, and otherwise "".
  constructor(onMessage, onDisconnect) {
    this.onMessage = onMessage;
    this.onDisconnect = onDisconnect;
    // The session id is in `sessionStorage` only during a reload, so that a duplicated tab gets a new session.
    this.sessionId = sessionStorage.getItem("sessionId") ?? "";
    addEventListener("pageshow", () => sessionStorage.removeItem("sessionId"));
    addEventListener("pagehide", () => {
      sessionStorage.setItem("sessionId", this.sessionId);
      this.socket.close();
    });
    this.openSocket();
  }

  get isOpen() {
    return this.socket.readyState === WebSocket.OPEN;
  }

  openSocket() {
    const query = new URLSearchParams({token, session: this.sessionId});
    this.socket = new WebSocket(`ws://${location.host}/socket?${query}`);
    this.socket.onopen = () => {
      this.commandCount = 0;
    };
    this.socket.onmessage = ({data}) => {
      const message = JSON.parse(data);
      if (message.type === "handshake") this.sessionId = message.sessionId;
      this.onMessage(message);
    };
    this.socket.onclose = ({code, reason}) => {
      if (code === NO_RECONNECT_CODE) {
        this.onDisconnect(reason);
      } else {
        this.onDisconnect("");
        setTimeout(() => this.openSocket(), RECONNECT_DELAY_MS);
      }
    };
  }

  sendCommand(command) {
    if (!this.isOpen) return;
    this.socket.send(JSON.stringify(command));
    this.commandCount += 1;
  }
}
