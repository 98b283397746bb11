"use strict";(self.rspackChunkspace_kernels=self.rspackChunkspace_kernels||[]).push([[266],{18(e,o,r){var t=r(19),a=r.n(t),n=r(20),i=(r.n(n))()(a());i.push([e.id,`/* The state, in the toolbar and the panel */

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
`,""]),r.d(o,{},{A:i})},20(e){e.exports=function(e){var o=[];return o.toString=function(){return this.map(function(o){var r="",t=void 0!==o[5];return o[4]&&(r+="@supports (".concat(o[4],") {")),o[2]&&(r+="@media ".concat(o[2]," {")),t&&(r+="@layer".concat(o[5].length>0?" ".concat(o[5]):""," {")),r+=e(o),t&&(r+="}"),o[2]&&(r+="}"),o[4]&&(r+="}"),r}).join("")},o.i=function(e,r,t,a,n){"string"==typeof e&&(e=[[null,e,void 0]]);var i={};if(t)for(var s=0;s<this.length;s++){var l=this[s][0];null!=l&&(i[l]=!0)}for(var d=0;d<e.length;d++){var p=[].concat(e[d]);t&&i[p[0]]||(void 0!==n&&(void 0===p[5]||(p[1]="@layer".concat(p[5].length>0?" ".concat(p[5]):""," {").concat(p[1],"}")),p[5]=n),r&&(p[2]&&(p[1]="@media ".concat(p[2]," {").concat(p[1],"}")),p[2]=r),a&&(p[4]?(p[1]="@supports (".concat(p[4],") {").concat(p[1],"}"),p[4]=a):p[4]="".concat(a)),o.push(p))}},o}},19(e){e.exports=function(e){return e[1]}},11(e,o,r){r.r(o);var t=r(12),a=r.n(t),n=r(13),i=r.n(n),s=r(14),l=r.n(s),d=r(15),p=r.n(d),c=r(16),u=r.n(c),f=r(17),m=r.n(f),v=r(18),h={};h.styleTagTransform=m(),h.setAttributes=p(),h.insert=l().bind(null,"head"),h.domAPI=i(),h.insertStyleElement=u(),a()(v.A,h);let k=v.A&&v.A.locals?v.A.locals:void 0;r.d(o,{},{default:k})},12(e){var o=[];function r(e){for(var r=-1,t=0;t<o.length;t++)if(o[t].identifier===e){r=t;break}return r}function t(e,t){for(var a={},n=[],i=0;i<e.length;i++){var s=e[i],l=t.base?s[0]+t.base:s[0],d=a[l]||0,p="".concat(l," ").concat(d);a[l]=d+1;var c=r(p),u={css:s[1],media:s[2],sourceMap:s[3],supports:s[4],layer:s[5]};if(-1!==c)o[c].references++,o[c].updater(u);else{var f=function(e,o){var r=o.domAPI(o);return r.update(e),function(o){o?(o.css!==e.css||o.media!==e.media||o.sourceMap!==e.sourceMap||o.supports!==e.supports||o.layer!==e.layer)&&r.update(e=o):r.remove()}}(u,t);t.byIndex=i,o.splice(i,0,{identifier:p,updater:f,references:1})}n.push(p)}return n}e.exports=function(e,a){var n=t(e=e||[],a=a||{});return function(e){e=e||[];for(var i=0;i<n.length;i++){var s=r(n[i]);o[s].references--}for(var l=t(e,a),d=0;d<n.length;d++){var p=r(n[d]);0===o[p].references&&(o[p].updater(),o.splice(p,1))}n=l}}},14(e){var o={};e.exports=function(e,r){var t=function(e){if(void 0===o[e]){var r=document.querySelector(e);if(window.HTMLIFrameElement&&r instanceof window.HTMLIFrameElement)try{r=r.contentDocument.head}catch(e){r=null}o[e]=r}return o[e]}(e);if(!t)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");t.appendChild(r)}},16(e){e.exports=function(e){var o=document.createElement("style");return e.setAttributes(o,e.attributes),e.insert(o,e.options),o}},15(e,o,r){e.exports=function(e){var o=r.nc;o&&e.setAttribute("nonce",o)}},13(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var o=e.insertStyleElement(e);return{update:function(r){var t,a,n;t="",r.supports&&(t+="@supports (".concat(r.supports,") {")),r.media&&(t+="@media ".concat(r.media," {")),(a=void 0!==r.layer)&&(t+="@layer".concat(r.layer.length>0?" ".concat(r.layer):""," {")),t+=r.css,a&&(t+="}"),r.media&&(t+="}"),r.supports&&(t+="}"),(n=r.sourceMap)&&"u">typeof btoa&&(t+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(n))))," */")),e.styleTagTransform(t,o,e.options)},remove:function(){var e;null===(e=o).parentNode||e.parentNode.removeChild(e)}}}},17(e){e.exports=function(e,o){if(o.styleSheet)o.styleSheet.cssText=e;else{for(;o.firstChild;)o.removeChild(o.firstChild);o.appendChild(document.createTextNode(e))}}}}]);