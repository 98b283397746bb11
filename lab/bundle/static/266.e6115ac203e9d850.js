"use strict";(self.rspackChunkspace_kernels=self.rspackChunkspace_kernels||[]).push([[266],{20(o,e,r){var t=r(21),a=r.n(t),n=r(22),i=(r.n(n))()(a());i.push([o.id,`/* The state, in the toolbar and the panel */

.sk-Status {
  display: inline-flex;
  align-items: center;
  gap: 6px;
  color: var(--jp-ui-font-color1);
  white-space: nowrap;
}

.sk-Status-mark {
  box-sizing: border-box;
  width: 9px;
  height: 9px;
  border: 2px solid var(--jp-ui-font-color2);
  border-radius: 50%;
}

.sk-Status[data-state="running"] .sk-Status-mark {
  border-color: var(--jp-success-color1);
  background: var(--jp-success-color1);
}

.sk-Status[data-state="paused"] .sk-Status-mark {
  border-width: 0 3px;
  border-color: var(--jp-warn-color1);
  border-radius: 0;
}

.sk-Status[data-state="changing"] .sk-Status-mark {
  border-color: var(--jp-brand-color1);
}

.sk-Status[data-state="exited"] .sk-Status-mark,
.sk-Status[data-state="unavailable"] .sk-Status-mark {
  border-color: var(--jp-error-color1);
}

.sk-Status-emulated {
  padding: 0 6px;
  border: var(--jp-border-width) solid var(--jp-warn-color1);
  border-radius: 8px;
  font-size: var(--jp-ui-font-size0);
  line-height: 14px;
}

/* The toolbar */

.sk-Controls {
  display: flex;
  align-items: center;
  height: 100%;
  margin-right: 4px;
  padding-right: 4px;
  border-right: var(--jp-border-width) solid var(--jp-border-color2);
}

.sk-Controls .jp-Button {
  min-width: 0;
  min-height: 24px;
  padding: 0 6px;
}

/* The panel */

.sk-Panel,
.sk-Loaded {
  outline: none;
}

.sk-Panel .jp-SidePanel-header {
  display: block;
  padding: 0;
  border: none;
  font-size: var(--jp-ui-font-size1);
  font-weight: normal;
  letter-spacing: normal;
  text-transform: none;
}

.sk-Summary {
  display: grid;
  grid-template-columns: minmax(0, 1fr);
  gap: 4px;
  padding: 10px 12px;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
}

.sk-Summary h2 {
  margin: 0;
  overflow: hidden;
  font-size: inherit;
  font-weight: 600;
  text-overflow: ellipsis;
  white-space: nowrap;
}

.sk-Summary p {
  margin: 0;
}

.sk-Summary p,
.sk-Row-detail {
  color: var(--jp-ui-font-color2);
  font-size: calc(var(--jp-ui-font-size1) - 1px);
}

.sk-Placeholder {
  padding: 24px 16px;
  color: var(--jp-ui-font-color2);
  text-align: center;
}

.sk-Placeholder h2 {
  font-size: var(--jp-ui-font-size2);
}

.sk-Section {
  overflow: auto;
}

.sk-Note {
  margin: 8px 12px;
  color: var(--jp-ui-font-color2);
  overflow-wrap: anywhere;
}

.sk-Note.sk-mod-error {
  padding-left: 8px;
  border-left: 3px solid var(--jp-error-color1);
  color: var(--jp-ui-font-color1);
}

.sk-List {
  margin: 0;
  padding: 4px 0;
  list-style: none;
}

.sk-Row {
  position: relative;
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 2px 4px;
  padding: 6px 12px;
}

.sk-Row-heading {
  display: flex;
  align-items: baseline;
  gap: 8px;
  width: 100%;
}

.sk-Row-text {
  flex: 1;
  min-width: 0;
  line-height: 1.35;
  overflow-wrap: anywhere;
}

.sk-Row-title.sk-mod-code {
  font-family: var(--jp-code-font-family);
  font-size: calc(var(--jp-code-font-size) - 1px);
}

.jp-Button.jp-mod-small.sk-Action {
  flex: none;
  min-height: 22px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
}

.jp-Button.jp-mod-small.sk-Action:hover {
  background: var(--jp-layout-color2);
}

.sk-Controls .jp-Button[aria-disabled="true"],
.jp-Button.sk-Action[aria-disabled="true"] {
  cursor: not-allowed;
  opacity: 0.4;
}

.sk-Action:focus-visible,
.sk-Controls .jp-Button:focus-visible {
  outline: 2px solid var(--jp-focus-outline-color, var(--jp-brand-color1));
  outline-offset: -1px;
}

p.sk-Row-detail {
  width: 100%;
  margin: 0;
  overflow-wrap: anywhere;
}

.sk-More summary {
  padding: 4px 12px;
  color: var(--jp-ui-font-color2);
  cursor: pointer;
}

.sk-Ended {
  max-height: 30vh;
  overflow: auto;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
}

.sk-Diff {
  width: 100%;
  max-height: 300px;
  margin: 2px 0;
  overflow: auto;
  font-family: var(--jp-code-font-family);
  font-size: calc(var(--jp-code-font-size) - 2px);
}

.sk-Diff [data-sign="+"] {
  color: var(--jp-success-color0);
}

.sk-Diff [data-sign="-"] {
  color: var(--jp-error-color0);
}

/* A cell that the kernel has forgotten */

.sk-mod-undone .jp-InputPrompt {
  text-decoration: line-through;
}

.sk-mod-undone .jp-OutputArea {
  opacity: 0.4;
}

.sk-mod-undone .jp-CellFooter {
  height: auto;
}

.sk-mod-undone .jp-CellFooter::before {
  content: "Undone: the kernel does not remember this run.";
  margin-left: calc(var(--jp-cell-prompt-width) + 12px);
  color: var(--jp-warn-color0);
  font-size: var(--jp-ui-font-size1);
}

/* Dialogs */

.sk-Listed {
  max-width: 600px;
  overflow: auto;
  overflow-wrap: anywhere;
}

.sk-Form {
  display: grid;
  gap: 8px;
  max-width: 480px;
}

.sk-Form label {
  display: block;
}

.sk-Form input:not([type="checkbox"]) {
  display: block;
  box-sizing: border-box;
  width: 100%;
  margin-top: 4px;
}

.sk-Form code {
  font-family: var(--jp-code-font-family);
  overflow-wrap: anywhere;
}

/* The timeline's line, and a dot on it for each row */

.sk-Timeline .sk-Row {
  --sk-dot-centre: 15px;

  padding-left: 30px;
}

.sk-Timeline .sk-mod-now {
  --sk-dot-centre: 50%;
}

.sk-Timeline .sk-Row::before {
  content: "";
  position: absolute;
  inset: 0 auto 0 16px;
  border-left: 1px solid var(--jp-border-color1);
}

.sk-Timeline .sk-Row:first-child::before {
  top: var(--sk-dot-centre);
}

.sk-Timeline .sk-Row:last-child::before {
  bottom: calc(100% - var(--sk-dot-centre));
}

.sk-Timeline .sk-Row::after {
  content: "";
  position: absolute;
  top: calc(var(--sk-dot-centre) - 4.5px);
  left: 12px;
  box-sizing: border-box;
  width: 9px;
  height: 9px;
  border: 2px solid var(--jp-border-color0);
  border-radius: 50%;
  background: var(--jp-layout-color1);
}

.sk-Timeline .sk-mod-now::after {
  border-color: var(--jp-brand-color1);
}

.sk-Timeline .sk-mod-named::after {
  border-color: var(--jp-brand-color1);
  background: var(--jp-brand-color1);
}

.sk-mod-now .sk-Row-title,
.sk-mod-named .sk-Row-title {
  font-weight: 600;
}
`,""]),r.d(e,{},{A:i})},22(o){o.exports=function(o){var e=[];return e.toString=function(){return this.map(function(e){var r="",t=void 0!==e[5];return e[4]&&(r+="@supports (".concat(e[4],") {")),e[2]&&(r+="@media ".concat(e[2]," {")),t&&(r+="@layer".concat(e[5].length>0?" ".concat(e[5]):""," {")),r+=o(e),t&&(r+="}"),e[2]&&(r+="}"),e[4]&&(r+="}"),r}).join("")},e.i=function(o,r,t,a,n){"string"==typeof o&&(o=[[null,o,void 0]]);var i={};if(t)for(var s=0;s<this.length;s++){var l=this[s][0];null!=l&&(i[l]=!0)}for(var p=0;p<o.length;p++){var d=[].concat(o[p]);t&&i[d[0]]||(void 0!==n&&(void 0===d[5]||(d[1]="@layer".concat(d[5].length>0?" ".concat(d[5]):""," {").concat(d[1],"}")),d[5]=n),r&&(d[2]&&(d[1]="@media ".concat(d[2]," {").concat(d[1],"}")),d[2]=r),a&&(d[4]?(d[1]="@supports (".concat(d[4],") {").concat(d[1],"}"),d[4]=a):d[4]="".concat(a)),e.push(d))}},e}},21(o){o.exports=function(o){return o[1]}},13(o,e,r){r.r(e);var t=r(14),a=r.n(t),n=r(15),i=r.n(n),s=r(16),l=r.n(s),p=r(17),d=r.n(p),c=r(18),u=r.n(c),f=r(19),m=r.n(f),h=r(20),v={};v.styleTagTransform=m(),v.setAttributes=d(),v.insert=l().bind(null,"head"),v.domAPI=i(),v.insertStyleElement=u(),a()(h.A,v);let k=h.A&&h.A.locals?h.A.locals:void 0;r.d(e,{},{default:k})},14(o){var e=[];function r(o){for(var r=-1,t=0;t<e.length;t++)if(e[t].identifier===o){r=t;break}return r}function t(o,t){for(var a={},n=[],i=0;i<o.length;i++){var s=o[i],l=t.base?s[0]+t.base:s[0],p=a[l]||0,d="".concat(l," ").concat(p);a[l]=p+1;var c=r(d),u={css:s[1],media:s[2],sourceMap:s[3],supports:s[4],layer:s[5]};if(-1!==c)e[c].references++,e[c].updater(u);else{var f=function(o,e){var r=e.domAPI(e);return r.update(o),function(e){e?(e.css!==o.css||e.media!==o.media||e.sourceMap!==o.sourceMap||e.supports!==o.supports||e.layer!==o.layer)&&r.update(o=e):r.remove()}}(u,t);t.byIndex=i,e.splice(i,0,{identifier:d,updater:f,references:1})}n.push(d)}return n}o.exports=function(o,a){var n=t(o=o||[],a=a||{});return function(o){o=o||[];for(var i=0;i<n.length;i++){var s=r(n[i]);e[s].references--}for(var l=t(o,a),p=0;p<n.length;p++){var d=r(n[p]);0===e[d].references&&(e[d].updater(),e.splice(d,1))}n=l}}},16(o){var e={};o.exports=function(o,r){var t=function(o){if(void 0===e[o]){var r=document.querySelector(o);if(window.HTMLIFrameElement&&r instanceof window.HTMLIFrameElement)try{r=r.contentDocument.head}catch(o){r=null}e[o]=r}return e[o]}(o);if(!t)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");t.appendChild(r)}},18(o){o.exports=function(o){var e=document.createElement("style");return o.setAttributes(e,o.attributes),o.insert(e,o.options),e}},17(o,e,r){o.exports=function(o){var e=r.nc;e&&o.setAttribute("nonce",e)}},15(o){o.exports=function(o){if("u"<typeof document)return{update:function(){},remove:function(){}};var e=o.insertStyleElement(o);return{update:function(r){var t,a,n;t="",r.supports&&(t+="@supports (".concat(r.supports,") {")),r.media&&(t+="@media ".concat(r.media," {")),(a=void 0!==r.layer)&&(t+="@layer".concat(r.layer.length>0?" ".concat(r.layer):""," {")),t+=r.css,a&&(t+="}"),r.media&&(t+="}"),r.supports&&(t+="}"),(n=r.sourceMap)&&"u">typeof btoa&&(t+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(n))))," */")),o.styleTagTransform(t,e,o.options)},remove:function(){var o;null===(o=e).parentNode||o.parentNode.removeChild(o)}}}},19(o){o.exports=function(o,e){if(e.styleSheet)e.styleSheet.cssText=o;else{for(;e.firstChild;)e.removeChild(e.firstChild);e.appendChild(document.createTextNode(o))}}}}]);